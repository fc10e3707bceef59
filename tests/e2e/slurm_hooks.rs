//! The hooks and the nodes' protocol, on real cgroup trees in each of Slurm's shapes. `guest::slurm` tests
//! with Slurm itself.

use std::io::{Read, Write};

use iostall_tests::*;

use crate::slurm_nodes::{BOTH, allocate, new_id};
use crate::slurm_site::Site;

/// Returns what the hook complained of.
pub fn hook(node: &Node, which: &str, id: u32, more: &[(&str, &str)]) -> String {
    let mut command = std::process::Command::new(node.dir.join("bin/iostall"));
    command.env_clear().args(["slurm", which, "--socket"]).arg(&node.socket);
    command
        .env("SLURM_JOB_ID", id.to_string())
        .env("SLURM_JOB_UID", ANN.to_string())
        .env("SLURMD_NODENAME", "n1")
        .env("SLURM_NODELIST", "n1");
    finish(command.envs(more.iter().copied())).exits(0, "").stderr
}

#[test]
fn every_v2_layout_is_found_and_only_the_users_steps_are_killed() {
    let site = Site::new(|_| String::new());
    let layouts =
        [(1, "slurmstepd.scope/job_1"), (2, "n1_slurmstepd.scope/job_2"), (3, "slurmstepd.scope/s5K1KKYAYG5D00")];
    for (id, path) in layouts {
        site.prolog(id, &[("SLURM_JOB_SLUID", if id == 3 { "s5K1KKYAYG5D00" } else { "" })]);
        assert_eq!(site.node().status(&id.to_string())["state"], "pending");
        site.start_stepd(path);
        for step in ["batch/user/task_0", "0/user/task_0", "extern/user/task_special"] {
            site.job.start_in(&format!("{path}/step_{step}"), "exec sleep 1000");
        }
    }
    for (id, path) in layouts {
        site.node().wait_for_event(&id.to_string(), "killed");
        let alive = ["batch/user/task_0", "0/user/task_0", "batch/slurm", "extern/user/task_special"]
            .map(|it| site.is_populated(&format!("{path}/step_{it}")));
        assert_eq!(alive, [false, false, true, true]);
        assert_has(
            &site.commands.read("calls"),
            &format!("scontrol update JobId={id} AdminComment=earlier; iostall: no I/O"),
        );
        hook(site.node(), "epilog", id, &[]);
        assert!(site.node().status(&id.to_string()).is_null());
    }
}

#[test]
fn ranks_adopted_into_the_extern_step_keep_the_job_alive() {
    let site = Site::new(|_| String::new());
    site.prolog(1, &[]);
    site.job.start_in("slurmstepd.scope/job_1/step_batch/user/task_0", "exec sleep 1000");
    site.job.start_in("slurmstepd.scope/job_1/step_extern/user/task_special", "exec workload write");
    wait_timeouts(3.0);
    assert!(site.node().events("1", "stalled").is_empty());
    site.job.dir.write("stop", "");
    site.node().wait_for_event("1", "killed");
}

#[test]
fn hooks_succeed_whatever_is_wrong_and_a_returning_daemon_catches_up() {
    let site = Site::new(|_| String::new());
    let node = site.node();
    site.prolog(1, &[]);
    site.prolog(2, &[("SLURM_JOB_COMMENT", "not asking")]);
    assert_has(&hook(node, "prolog", 0, &[("SLURM_JOB_ID", "x")]), "SLURM_JOB_ID is not set");
    node.cli(&["slurm", "prolog", "--nonsense"]).ok();
    node.signal(nix::sys::signal::Signal::SIGSTOP);
    assert_has(&site.prolog(3, &[]), "did not answer in time");
    node.kill();
    assert_has(&hook(node, "epilog", 1, &[]), "no daemon is listening");
    site.prolog(4, &[]);
    node.start(&[]);
    assert_eq!(["1", "2", "3", "4"].map(|id| node.status(id).is_object()), [false, false, true, true]);
}

#[test]
fn watching_all_jobs_only_reports_until_a_rule_says_kill() {
    let site = Site::new(|_| {
        "watch = 'all'\nrule = [{ user = ['boss'], exempt = true }, { partition = ['gpu'], policy.on-stall = 'kill' }]"
            .into()
    });
    for (id, variable) in
        [(1, ("SLURM_JOB_PARTITION", "cpu")), (2, ("SLURM_JOB_PARTITION", "gpu")), (3, ("SLURM_JOB_USER", "boss"))]
    {
        site.prolog(id, &[("SLURM_JOB_COMMENT", ""), variable]);
        site.job.start_in(&format!("slurmstepd.scope/job_{id}/step_batch/user/task_0"), "exec sleep 1000");
    }
    site.node().wait_for_event("2", "killed");
    site.node().wait_for_state("1", "stalled");
    assert!(site.node().status("3").is_null() && !site.commands.read("calls").contains("notify 1"));
}

#[test]
fn a_node_that_was_told_only_its_steps_nodes_does_not_take_itself_for_the_first() {
    let site = Site::new(|_| String::new());
    site.commands.write("NodeList", "n[0-1]");
    for (id, comment) in [(1, "iostall"), (2, "iostall:scope=lead")] {
        site.prolog(id, &[("SLURM_JOB_NUM_NODES", "2"), ("SLURM_JOB_COMMENT", comment)]);
        site.job.start_in(&format!("slurmstepd.scope/job_{id}/step_0/user/task_0"), "exec sleep 1000");
    }
    wait_until("both questions", || site.commands.read("calls").matches("squeue").count() == 2);
    wait_timeouts(2.0);
    assert!(["1", "2"].iter().all(|id| site.node().events(id, "stalled").is_empty()));

    site.commands.write("NodeList", "n[1-2]");
    site.prolog(3, &[("SLURM_JOB_NUM_NODES", "2"), ("SLURM_JOB_COMMENT", "iostall:scope=lead")]);
    site.job.start_in("slurmstepd.scope/job_3/step_0/user/task_0", "exec sleep 1000");
    site.node().wait_for_event("3", "killed");
}

#[test]
fn a_job_that_is_cancelled_in_its_grace_time_is_not_requeued() {
    let site = Site::new(|_| String::new());
    for (id, state) in [(1, "CANCELLED"), (2, "FAILED")] {
        site.commands.write("State", "RUNNING");
        site.prolog(id, &[("SLURM_JOB_COMMENT", "iostall:on-stall=requeue,signal=URG,grace=1h")]);
        site.job.start_in(&format!("slurmstepd.scope/job_{id}/step_batch/user/task_0"), "exec sleep 1000");
        site.node().wait_for_state(&id.to_string(), "killing");
        site.commands.write("State", state);
        let questions = || site.commands.read("calls").matches("squeue").count();
        let before = questions();
        hook(site.node(), "epilog", id, &[]);
        wait_until("the question", || questions() > before);
        wait_timeouts(0.5);
    }
    wait_until("the requeue", || site.commands.read("calls").contains("scontrol requeue 2"));
    assert!(!site.commands.read("calls").contains("requeue 1"));
}

/// It takes a minute, which a site's own prolog is allowed.
#[test]
fn a_job_whose_cgroup_is_never_found_is_told() {
    let site = Site::new(|_| String::new());
    site.prolog(1, &[]);
    site.job.cgroup.make("slurmstepd.scope/job_1");
    site.prolog(2, &[]);
    wait_until("the message", || site.commands.read("calls").contains("notify 2 iostall: no cgroup of this job"));
    assert_eq!(site.node().metric("iostall_errors_total{kind=\"cgroup\"}"), Some(1.0));
}

#[test]
fn a_job_whose_output_slurmstepd_cannot_write_is_blocked() {
    let site = Site::new(|_| String::new());
    let fuse = Fuse::dead(&site.job.dir.join("dead"));
    site.prolog(1, &[]);
    site.job.start_in("slurmstepd.scope/job_1/step_0/slurm", "ln -s /bin/sync slurmstepd; exec ./slurmstepd dead/file");
    site.job.start_in("slurmstepd.scope/job_1/step_0/user/task_0", "exec sleep 1000");
    site.node().wait_for_state("1", "blocked");
    drop(fuse);
    site.node().wait_for_event("1", "killed");
}

#[test]
fn doctor_names_what_is_wrong_with_slurm() {
    let port = free_port();
    let site = Site::new(|dir| {
        let closed = free_port();
        format!(
            "[cluster]\nkey-file = '{}'\nlisten = '127.0.0.1:{port}'\naddresses.n2 = '127.0.0.1:{closed}'",
            dir.cluster_key()
        )
    });
    let dir = site.commands.path().display();
    site.commands.script("sinfo", "echo n2");
    let shown = format!("ProctrackType = proctrack/linuxproc\nSLURM_CONF = {dir}/slurm.conf\nSLURM_VERSION = 19.05.1");
    site.commands.script("scontrol", &format!("echo '{shown}'"));
    site.commands.write("old.c", "unsigned plugin_version = 22 << 16 | 5 << 8;");
    finish(site.node().command("gcc").args(["-shared", "-o", &format!("{dir}/iostall.so"), &format!("{dir}/old.c")]))
        .ok();
    site.commands.write("plugstack.conf", format!("optional {dir}/iostall.so"));
    let doctor = || site.node().cli(&["doctor", "--config", "iostall.toml"]).exits(1, "").stdout;
    let text = doctor();
    for cure in [
        "set Prolog=/usr/libexec/iostall/prolog",
        "set Epilog=/usr/libexec/iostall/epilog",
        "set ProctrackType=proctrack/cgroup",
        "built for Slurm 22.05, not 19.05.1",
        "n2: cannot connect",
    ] {
        assert_has(&text, cure);
    }
    site.commands.write("key", "short");
    assert_has(&doctor(), "FAIL  cluster key");
}

#[test]
fn an_impostor_that_claims_silence_causes_no_kill() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (own, impostor) = (free_port(), listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut vote = serde_json::to_value(iostall::bench::Vote::abstention()).unwrap();
        vote["has_processes"] = true.into();
        let body = serde_json::json!({"node": "n2", "answer": {"vote": vote}}).to_string();
        for mut stream in listener.incoming().flatten().take(1000) {
            let response = format!(
                "HTTP/1.1 200 OK\r\niostall-signature: {}\r\ncontent-length: {}\r\n\r\n{body}",
                "0".repeat(64),
                body.len()
            );
            let _ = stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(response.as_bytes()));
        }
    });
    let site = Site::new(|dir| {
        format!(
            "[cluster]\nkey-file = '{}'\nlisten = '127.0.0.1:{own}'\naddresses.n2 = '{impostor}'",
            dir.cluster_key()
        )
    });
    site.commands.write("NodeList", "n[1-2]");
    for (id, comment) in [(1, "iostall"), (2, "iostall:scope=lead")] {
        site.prolog(id, &[("SLURM_NODELIST", "n[1-2]"), ("SLURM_JOB_COMMENT", comment)]);
        site.job.start_in(&format!("slurmstepd.scope/job_{id}/step_batch/user/task_0"), "exec sleep 1000");
    }
    assert_has(site.node().wait_for_event("1", "node-lost")["message"].as_str().unwrap(), "not signed");
    assert_has(site.node().wait_for_event("1", "stalled")["message"].as_str().unwrap(), "Only reported");
    site.node().wait_for_event("2", "killed");
    assert!(site.is_populated("slurmstepd.scope/job_1/step_batch/user/task_0"));
    assert_eq!(site.node().metric("iostall_lost_nodes"), Some(1.0));
}

#[test]
fn only_a_slurmstepd_that_root_has_started_excuses_a_job() {
    let sites @ [site, _] = &Site::pair(["n1", "n2"], BOTH, || ());
    // Like sudo, it makes root its real user.
    let source = site.job.dir.write("setuid.c", "#include <unistd.h>\nint main() { return setuid(0) || pause(); }");
    let setuid = site.job.dir.join("setuid").display().to_string();
    finish(site.node().command("sh").args(["-c", "gcc -o $0 $1 && chmod u+s $0", &setuid, &source])).ok();

    let cases = [(0, "/bin/sleep", "report"), (BOB, "/bin/sleep", "kill"), (BOB, &setuid, "kill")];
    let started = cases.map(|(uid, program, outcome)| {
        let (id, stray) = (new_id(), Job::on(site.node()).owned_by(uid));
        let start = format!("exec -a 'slurmstepd: [{id}.0]' ./slurmstepd 1000");
        stray.start(&format!("ln -s {program} slurmstepd; exec bash -c \"{start}\""));
        let has_title =
            |pid: &u32| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with(b"slurm"));
        wait_until("its title", || stray.cgroup.processes().iter().any(has_title));
        (id, stray, outcome)
    });
    for (id, ..) in &started {
        allocate(sites, *id, BOTH, "iostall");
        site.start_step(*id, "batch", "exec sleep 1000");
    }
    for (id, _, outcome) in &started {
        site.node().wait_for_event(&id.to_string(), "stalled");
        assert_eq!(site.node().report(&id.to_string())["outcome"], *outcome);
    }
}
