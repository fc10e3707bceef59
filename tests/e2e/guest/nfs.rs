//! Outages of the kernel's NFS server, which runs in the same guest. The tests run one at a time.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use iostall_tests::*;

use super::shell;

const START_SERVER: &str = "rpc.nfsd -H 127.0.0.1 -G 10 -L 10 8";
const STOPPED_SERVER: [&str; 2] = ["rpc.nfsd 0", START_SERVER];
const LOST_PACKETS: [&str; 2] = ["tc qdisc add dev lo root netem loss 100%", "tc qdisc del dev lo root"];
/// The ways in which `nfs_user.py` waits for the server itself.
const DIRECT: [&str; 7] = ["sqlite", "fsync", "lookup", "close", "fault", "flock", "setlk"];

/// Longer than the server's grace period, in which it answers `statfs` but opens no file.
fn limit() -> Duration {
    Duration::from_secs(16)
}

fn mount(version: u32) -> Mounted {
    static SERVER: Once = Once::new();
    SERVER.call_once(|| {
        shell(&format!(
            "mkdir -p /scratch/export /run/rpcbind /var/lib/nfs/v4recovery /var/lib/nfs/sm /var/lib/nfs/sm.bak
             echo '/scratch/export 127.0.0.1(rw,fsid=0,insecure,no_root_squash,no_subtree_check)' > /etc/exports
             mount -t nfsd nfsd /proc/fs/nfsd
             rpcbind; rpc.statd --no-notify; exportfs -r; rpc.mountd; {START_SERVER}"
        ));
    });
    let (point, export) = (unique("/scratch/nfs"), if version == 3 { "/scratch/export" } else { "/" });
    shell(&format!(
        "rm -rf /scratch/export/*; mkdir {point}; mount -t nfs -o vers={version},hard,actimeo=1 127.0.0.1:{export} {point}"
    ));
    Mounted(point.into())
}

fn user(node: &Arc<Node>, kind: &str, folder: &str) -> Job {
    let job = Job::on(node);
    job.start(&format!("exec python3 {} {kind} {folder}", source("tests/fixtures/nfs_user.py").display()));
    job
}

fn outage(version: u32, [begin, end]: [&str; 2], blocked_kinds: &[&str]) {
    let mounted = mount(version);
    let (mount, timeout) = (mounted.0.to_str().unwrap(), seconds(limit()));
    // The second daemon disregards the mount, so there each job's own wait has to save it.
    let (node, unaware) = (Node::with("mount-timeout = 3"), Node::with("disregard-mounts = ['/scratch/nfs*']"));
    let server = user(&node, "server", mount);
    let direct = DIRECT.map(|kind| user(&node, kind, mount));
    server.dir.wait_for("socket");
    let (client, sleeper) = (user(&node, "client", server.dir.path().to_str().unwrap()), Job::on(&node));
    sleeper.start(&format!("while LD_LIBRARY_PATH={mount}/lib sleep 1; do printf . >> beats; done"));
    let healthy = || direct.iter().chain([&client, &sleeper]);
    healthy().for_each(|job| wait_until("a first round", || !job.dir.read("beats").is_empty()));
    healthy().for_each(|job| _ = job.watch(&["-t", &timeout]));
    for job in direct.iter().chain([&sleeper]) {
        unaware.cli(&["watch", &job.name, "--cgroup", job.cgroup.name(), "-t", &timeout]).ok();
    }

    shell(begin);
    let (began, hung) = (Instant::now(), Job::on(&node));
    hung.start("exec sleep 1000").watch(&["-t", &timeout]);
    for job in [&client, &hung] {
        assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), &format!("does not answer ({mount})"));
    }
    std::thread::sleep((limit() * 3).saturating_sub(began.elapsed()));
    for (kind, job) in DIRECT.iter().zip(&direct).filter(|(kind, _)| blocked_kinds.contains(kind)) {
        assert_eq!(unaware.status(&job.name)["mount"], mount, "{kind}: {}", unaware.status(&job.name));
    }
    assert_eq!(node.metric(&format!("iostall_mount_responsive{{mount=\"{mount}\"}}")), Some(0.0));

    let (beats, ended): (Vec<usize>, _) = (healthy().map(|job| job.dir.read("beats").len()).collect(), Instant::now());
    shell(end);
    hung.is_killed();
    assert!(ended.elapsed() >= limit());
    for (job, before) in healthy().zip(beats) {
        assert!(job.events("killing").is_empty() && unaware.events(&job.name, "killing").is_empty());
        wait_until("another round", || job.dir.read("beats").len() > before + 1);
    }
}

guest_tests! {
    fn v3_loses_its_packets() {
        outage(3, LOST_PACKETS, &DIRECT);
    }

    fn v4_loses_its_server() {
        outage(4, STOPPED_SERVER, &DIRECT);
    }

    fn full_v3_loses_its_server() {
        // Locks have a server of their own.
        outage(3, STOPPED_SERVER, &DIRECT[..5]);
    }

    fn full_v4_loses_its_packets() {
        outage(4, LOST_PACKETS, &DIRECT);
    }

    fn a_wait_for_a_lock_that_no_process_here_is_seen_to_hold_is_unknown() {
        let (mounted, holder, job) = (mount(4), Job::shared(), Job::shared());
        // On the server's side and by another name, as a process of another node would have it.
        holder.dir.copy("waits.py");
        let files = "/scratch/export/lock /scratch/export/other";
        holder.start(&format!(": > /scratch/export/lock; ln {files}; exec python3 waits.py hold /scratch/export/other posix"));
        holder.dir.wait_for("held");
        job.start(&format!("flock {}/lock true; exec sleep 1000", mounted.0.display()));
        let verdict = job.watch(&["--on-busy", "report", "-t", &seconds(limit())]).is_only_reported();
        assert_has(verdict["message"].as_str().unwrap(), "held on another node");
        drop(holder);
        job.is_killed();
    }

    fn a_wait_for_a_lock_that_another_process_holds_is_a_hang() {
        for version in [3, 4] {
            let (mounted, job) = (mount(version), Job::shared());
            let lock = mounted.0.join("lock");
            job.start(&format!("flock {0} sh -c 'echo > ready; flock {0} true'", lock.display())).dir.wait_for("ready");
            assert_eq!(job.watch(&[]).is_killed()["reason"], "no-io");
        }
    }
}
