//! Each mistake gets one message with its cure, and costs no registration.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use iostall_tests::*;

#[test]
fn a_bad_watch_is_refused_and_leaves_the_old_one() {
    let job = Job::shared();
    job.start("exec sleep 1000").watch(&["-t", "1h"]);
    let (own, root) = (job.cgroup.name(), TestCgroup::mount());
    let (missing, too_deep) = (format!("{own}-none"), format!("{own}/{}", ["d"; 16].join("/")));
    let many_globs = (0..30).map(|index| format!("a-long-name-{index}")).collect::<Vec<_>>().join(",");
    let mistakes = [
        (&["--cgroup", own, "-t", "10:30"][..], 2, "could be minutes and seconds or hours and minutes"),
        (&["--cgroup", own, "-t", "25:61:61"], 2, "minutes and seconds after hours must be under 60"),
        (&["--cgroup", own, "--grace", "1-24"], 2, "hours after days must be under 24"),
        (&["--cgroup", own, "--startup", "1.5:00:00"], 2, "only its last field may have a fraction"),
        (&["--cgroup", own, "-t", "-5"], 2, "is not a duration"),
        (&["--cgroup", own, "--action", "stakcs"], 2, "did you mean stacks?"),
        (&["--cgroup", own, "--count", "cpu"], 2, "write, read, stdout"),
        (&["--cgroup", own, "-t", "1s", "--ignore", &many_globs], 1, "too long together"),
        (&["--cgroup", &missing], 1, "add --wait"),
        (&["--cgroup", "/etc"], 1, "is not a cgroup"),
        (&["--cgroup", &format!("{own}/cgroup.procs")], 1, "is not a cgroup"),
        (&["--cgroup", root.to_str().unwrap()], 1, "is the root cgroup"),
        (&["--cgroup", &format!("{own}/..")], 1, "is the root cgroup"),
        (&["--cgroup", &too_deep, "--wait"], 1, "more than 16 levels deep"),
    ];
    for (flags, code, cure) in mistakes {
        job.node.cli(&[&["watch", &job.name], flags].concat()).exits(code, cure);
    }
    job.node.cli(&["watch", "second", "--cgroup", own]).exits(1, "is already watched");
    job.node.cli(&["watch", &"n".repeat(257), "--cgroup", own]).exits(1, "1 to 256 bytes");
    assert_eq!((job.status()["timeout_seconds"].as_f64(), job.status()["cgroup"].as_str()), (Some(3600.0), Some(own)));
}

#[test]
fn an_action_that_cannot_run_is_refused_before_the_command_starts() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("plain", "");
    job.dir.script("save", "touch saved");
    let mistakes =
        [("stakcs", "did you mean stacks?"), ("./plain", "chmod +x"), ("./none", "not exist"), ("save", "'./save'")];
    for (action, cure) in mistakes {
        job.finish(&format!("iostall run --action {action} -- touch started")).exits(125, cure);
    }
    assert!(!job.dir.has("started"));
    job.finish("PATH=.:$PATH iostall run -t $T --action save -- sleep 1000").exits(124, "stalled");
    assert!(job.dir.has("saved"));
}

#[test]
fn the_daemons_own_cgroup_is_refused_and_spared() {
    let job = Job::on(&Node::with(""));
    job.start("exec sleep 1000").watch(&[]);
    std::fs::write(job.cgroup.make("daemon").join("cgroup.procs"), job.node.pid().to_string()).unwrap();
    job.node
        .cli(&["watch", "own", "--cgroup", &format!("{}/daemon", job.cgroup.name())])
        .exits(1, "holds the iostall daemon");
    wait_until("the refusal", || job.node.log().contains("is not killed"));
    assert_eq!(job.cgroup.processes().len(), 2);
}

#[test]
fn a_malformed_or_oversized_request_is_answered_and_cut_off() {
    let node = Node::shared();
    let requests = [
        (b"not json\n".to_vec(), "malformed"),
        (b"\xff\x00\n".to_vec(), "malformed"),
        (br#"{"request":"explode"}"#.to_vec(), "unknown variant"),
        (br#"{"request":"status","jobs":1}"#.to_vec(), "unknown field"),
        ([br#"{"request":"status","job":"#.to_vec(), vec![b'['; 5000]].concat(), "recursion limit"),
        (br#"{"request":"set","policy":{"timeout":"25:61:61"}}"#.to_vec(), "must be under 60"),
        (vec![b'x'; 40_000], "longer than 32768 bytes"),
    ];
    for (request, cause) in requests {
        let (mut stream, mut reply) = (UnixStream::connect(&node.socket).unwrap(), Vec::new());
        let _ = stream.write_all(&request).and_then(|()| stream.shutdown(std::net::Shutdown::Write));
        let _ = stream.read_to_end(&mut reply);
        assert_has(&String::from_utf8(reply).unwrap(), cause);
    }
}

#[test]
fn a_daemon_that_cannot_start_says_why() {
    let node = Node::down("\n[policy]\ntimout = '1h'");
    node.cli(&["status"]).exits(1, "no daemon is listening");
    finish(&mut node.daemon_command()).exits(1, "iostall.toml:3: 'timout' is not a policy key");
    node.cli(&["daemon", "--config", "none.toml"]).exits(1, "cannot read the configuration none.toml");
    node.dir.write("iostall.toml", "[cluster]\nkey-file = 'none.key'\nlisten = '127.0.0.1:1'");
    node.cli(&["daemon", "--check", "--config", "iostall.toml"]).exits(1, "none.key");
    node.dir.write("iostall.toml", "[kubernetes]\nkubeconfig = 'none.yaml'");
    node.cli(&["daemon", "--check", "--config", "iostall.toml"])
        .exits(1, "kubernetes.kubeconfig: cannot use none.yaml");
    node.dir.write("iostall.toml", "");
    finish(node.daemon_command().uid(ANN)).exits(1, "needs root");
    let without_btf = "mount -t tmpfs none /sys/kernel/btf && exec iostall daemon --state-dir state";
    finish(node.command("unshare").args(["--mount", "sh", "-c", without_btf])).exits(1, "CONFIG_DEBUG_INFO_BTF");
    node.start(&[]);
    finish(&mut node.daemon_command()).exits(1, "another daemon uses the state directory");
    node.cli(&["daemon", "--state-dir", "other"]).exits(1, "another daemon is listening");
    node.cli(&["status"]).ok();
}

#[test]
fn hostile_names_stay_text() {
    let mut job = Job::on(&Node::with(""));
    job.name = "../a\n\x1b[2J\u{9b}\"\\".into();
    job.watch(&[])
        .start("printf 'x\\033[2J\\n) R' > /proc/self/comm; sleep 0.1; echo > log; sleep 1000; :")
        .is_killed();
    let printed = [&["status"][..], &["events"], &["events", "--json"], &["metrics"], &["report", &job.name]]
        .map(|it| job.node.cli(it).ok());
    for text in printed.into_iter().chain([job.node.log()]) {
        assert!(text.contains("[2J") && !text.contains(['\x1b', '\u{9b}']) && !text.contains("../a\n"), "{text}");
    }
}
