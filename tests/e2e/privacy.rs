//! What a job does is its owner's, and what a site's actions hold is root's.

use iostall_tests::*;

use crate::monitoring::get;
use crate::slurm_hooks::hook;
use crate::slurm_nodes::BOTH;
use crate::slurm_site::Site;

/// In the name of each of the owner's files, programs and mounts.
const OWNERS: &str = "patient";
/// In the name of root's process in the owner's cgroup, and of its file.
const ROOTS: &str = "audit";
const SECRET: &str = "hunter2";
/// Not `ANN`, because an MPI daemon outside Slurm's cgroups holds off the kill of all of its user's jobs.
const MPI_USER: u32 = 61_101;

/// Writes a file and hangs, and so has a last I/O and a stack.
const SOLVER: &str = "import time\nwith open('patient-4711.csv', 'w') as f: f.write('1')\ntime.sleep(1000)";
const POLLER: &str = "ln -s /bin/sh patient-poll; exec ./patient-poll -c 'while :; do echo waiting; sleep 0.2; done'";

/// Notes the arguments that `ps` shows of the action and of its parent.
fn action(dir: &Scratch) -> String {
    let program = dir.script("post", r#"cat /proc/$$/cmdline /proc/$PPID/cmdline >> "${0%/*}/action-arguments""#);
    format!("TOKEN={SECRET} {program}; exit 1")
}

fn submit(site: &Site, id: u32, uid: u32, option: &str, script: &str) -> Running {
    site.prolog(id, &[("SLURM_JOB_UID", &uid.to_string()), ("SPANK_IOSTALL", option), ("SLURM_JOB_NAME", OWNERS)]);
    site.start_step_as(uid, id, script)
}

/// What the commands print for this user, about all jobs and about each of these.
fn shown_to(site: &Site, uid: u32, jobs: &[&str]) -> String {
    let ask = |arguments: &[&str]| {
        let ran = site.node().cli_as(uid, arguments);
        ran.stdout + &ran.stderr
    };
    let mut text = ask(&["metrics"]);
    for command in ["status", "events", "history", "report"] {
        text += &(ask(&[command]) + &ask(&[command, "--json"]));
        for job in jobs {
            text += &ask(&[command, "--json", job]);
        }
    }
    text
}

#[track_caller]
fn assert_lacks(place: &str, text: &str, words: &[&str]) {
    let leaks: Vec<&str> = text.lines().filter(|line| words.iter().any(|word| line.contains(word))).collect();
    assert!(leaks.is_empty(), "{place} shows: {leaks:#?}");
}

#[test]
fn a_jobs_names_reach_only_its_owner_and_a_sites_secret_nobody() {
    let [site, other] = Site::pair(["n1", "n2"], "n1", || ());
    let actions = format!("[slurm]\npolicy = {{ action = ['{0}'], on-warn = ['{0}'] }}", action(&site.commands));
    site.node().dir.write("iostall.toml", site.node().dir.read("iostall.toml").replace("[slurm]", &actions));
    let (node, dir, port) = (site.node(), &site.job.dir, free_port());
    node.kill();
    node.start(&["--listen", &format!("127.0.0.1:{port}")]);
    dir.write("patient.py", SOLVER);
    // The mount must go first, because nothing kills a process that waits for it.
    let mut steps = Vec::new();
    let _mount = Fuse::dead(&dir.join("patient-mount"));
    let launcher = Job::on(node).owned_by(MPI_USER);
    launcher.start("ln -s /bin/sleep orted; exec ./orted 1000");

    steps.extend([
        submit(
            &site,
            1,
            ANN,
            "warn-signal=USR1",
            "ln -s $(command -v python3) patient-sim; exec ./patient-sim patient.py",
        ),
        submit(&site, 2, ANN, "blocked-timeout=1x", "exec sync patient-mount/file"),
        submit(&site, 3, ANN, "on-stall=report", POLLER),
        submit(&site, 4, ANN, "fatal='patient('", "exec sleep 1000"),
        submit(&site, 5, ANN, "on-stall=report", "exec sleep 1000"),
        site.start_step_as(MPI_USER, 6, "exec sleep 1000"),
    ]);
    site.commands.write("NodeList-6", BOTH);
    for site in [&site, &other] {
        site.prolog(6, &[("SLURM_JOB_UID", &MPI_USER.to_string()), ("SLURM_NODELIST", BOTH)]);
    }
    site.start_step(5, "0", "ln -s /bin/sh audit-sh; exec ./audit-sh -c 'sleep 1000 & echo 1 > audit.log; wait'");
    site.prolog(7, &[("SLURM_JOB_UID", &BOB.to_string())]);
    steps.push(site.start_step_as(BOB, 7, "exec sleep 1000"));
    let watched = Job::on(node).owned_by(ANN);
    let program = action(&site.commands);
    watched.start("exec sleep 1000").watch(&["--notify", &program, "--end", &program]);

    for (job, event) in [("1", "killed"), ("2", "stalled"), ("3", "repeating"), ("6", "unknown"), ("7", "killed")] {
        node.wait_for_event(job, event);
    }
    watched.wait_for_event("withdrawn");
    wait_until("the actions", || node.report("5")["actions"][0].is_object());
    wait_until("the refusal", || site.calls("notify 4") > 0);
    hook(node, "epilog", 1, &[]);
    let jobs = ["1", "2", "3", "5", "6", "7", &watched.name];

    let (anns, output) = (shown_to(&site, ANN, &jobs), site.commands.read("calls"));
    for name in ["patient-4711.csv", "patient-sim", "patient.py", "patient-mount", "patient-poll"] {
        assert_has(&anns, name);
        assert_has(&output, name);
    }
    assert_has(&anns, &format!("\"action\":\"{}\"", site.commands.join("post").display()));
    assert_has(&anns, "another user's process");
    assert_has(&shown_to(&site, MPI_USER, &["6"]), "orted");

    let comments = jobs.map(|job| site.commands.read(&format!("admin_comment-{job}"))).concat();
    let public = [
        ("the log", node.log(), "job 1 stalled: no I/O for"),
        ("AdminComment", comments, "outcome=kill"),
        ("/metrics", get(port, "/metrics").unwrap(), "iostall_job_blocked{job_id=\"2\""),
        ("ps, of Slurm's commands", site.commands.read("arguments"), "AdminComment="),
        ("ps, of the actions", site.commands.read("action-arguments"), "/post"),
        ("another user's view", shown_to(&site, BOB, &jobs), "Job 7 stalled"),
    ];
    for (place, text, expected) in &public {
        assert_has(text, expected);
        assert_lacks(place, text, &[OWNERS, ROOTS, SECRET, "orted ("]);
    }
    assert_lacks("the owner's view", &(anns + &output), &[ROOTS, SECRET]);
    assert_lacks("root's view", &shown_to(&site, 0, &jobs), &[SECRET]);
    for command in [&["doctor"][..], &["daemon", "--check"]] {
        let ran = node.cli(&[command, &["--config", "iostall.toml"]].concat());
        assert_lacks(command[0], &(ran.stdout + &ran.stderr), &[SECRET]);
    }
}
