//! A login node's relay in front of two real daemons. `guest::slurm::administration` has it with Slurm itself.

use std::sync::Arc;

use iostall_tests::*;
use serde_json::{Value, json};

use crate::slurm_hooks::hook;
use crate::slurm_nodes::{BOTH, new_id};
use crate::slurm_site::Site;

/// Its `squeue` and `sacct` print the files `squeue.out` and `sacct.out`, and fail without them.
pub struct Login {
    pub node: Arc<Node>,
    commands: Scratch,
}

impl Login {
    pub fn to([first, second]: &[Site; 2]) -> Self {
        let commands = Scratch::default();
        commands.script("sinfo", &format!("echo '{BOTH}'"));
        ["squeue", "sacct"].iter().for_each(|program| _ = commands.script(program, "cat $0.out"));
        let node = Node::down(&format!(
            "slurm.bin-dir = '{}'\n[cluster]\nkey-file = '{}'\nlisten = '127.0.0.1:1'\naddresses = {{ n1 = '{}', n2 = '{}' }}",
            commands.path().display(),
            commands.cluster_key(),
            first.address(),
            second.address()
        ));
        node.start_relay();
        Self { node, commands }
    }

    /// Has Slurm show this job as the task `123_4` of this user's array.
    fn list(&self, program: &str, id: u32, uid: u32, state: &str) {
        ["squeue", "sacct"].iter().for_each(|it| _ = self.commands.write(&format!("{it}.out"), ""));
        self.commands.write(&format!("{program}.out"), format!("{id}|123_4|{uid}|{state}|{BOTH}\n"));
    }

    #[track_caller]
    fn run(&self, uid: u32, words: &str) -> Finished {
        self.node.cli_as(uid, &words.split(' ').collect::<Vec<_>>())
    }
}

/// Ann's, and silent on both nodes.
fn start_job() -> ([Site; 2], Login, u32) {
    let (mut sites, id) = (Site::pair(["n1", "n2"], BOTH, || ()), new_id());
    for (site, step) in sites.iter_mut().zip(["batch", "0"]) {
        site.job.uid = ANN;
        site.prolog(id, &[("SLURM_NODELIST", BOTH), ("SLURM_JOB_COMMENT", "iostall:timeout=1h")]);
        site.start_step(id, step, "exec sleep 1000");
        site.node().wait_for_state(&id.to_string(), "running");
    }
    let login = Login::to(&sites);
    login.list("squeue", id, ANN, "RUNNING");
    (sites, login, id)
}

#[test]
fn the_owner_sees_and_steers_a_job_by_its_array_id_and_reads_of_it_afterwards() {
    let (sites, login, id) = start_job();
    let on_nodes = |field: &str| sites.each_ref().map(|site| site.node().status(&id.to_string())[field].clone());
    for words in ["status", "status 123_4", "status 123", &format!("status {id}")] {
        let table = login.run(ANN, words).ok();
        assert!(table.lines().count() == 2 && table.contains("123_4  running"), "{table}");
    }
    assert_has(&login.run(ANN, "stacks 123_4").ok(), "n2");
    login.run(ANN, "pause 1h").exits(1, "name your job with --job");
    login.run(ANN, "pause 1h --job 123_4").ok();
    login.run(ANN, "set --job 123_4 --action /bin/true").exits(1, "action");
    login.run(ANN, &format!("set --job 123_4 -t {}", seconds(timeout()))).ok();
    wait_timeouts(2.0);
    assert_eq!(on_nodes("state"), ["paused"; 2]);
    assert_eq!(on_nodes("timeout_seconds"), [timeout().as_secs_f64(); 2]);
    login.run(ANN, "resume --job 123_4").ok();
    sites[0].node().wait_for_event(&id.to_string(), "killed");

    sites.iter().for_each(|site| _ = hook(site.node(), "epilog", id, &[]));
    login.list("sacct", id, ANN, "FAILED");
    login.run(ANN, "status 123_4").exits(1, "`iostall history` shows");
    ["report", "report 123_4"].iter().for_each(|it| assert_has(&login.run(ANN, it).ok(), &format!("Job {id} stalled")));
    assert_has(&login.run(ANN, "stacks 123_4").ok(), "has ended");
    assert_has(&login.run(ANN, "events 123_4").ok(), "n2: ");
    for arguments in [&[][..], &["123_4"]] {
        let fields = |it: &Value| json!([it["alias"], it["end"], it["node_count"]]);
        assert_eq!(
            login.node.history(ANN, arguments).iter().map(fields).collect::<Vec<_>>(),
            [json!(["123_4", "killed", 2])]
        );
    }
    let total = &login.node.summary(&["--cluster"])["total"];
    assert_eq!([&total["jobs"], &total["killed"], &total["saved_node_hours"]], [&json!(1), &json!(1), &json!(4.0)]);
    assert_eq!(login.node.history(BOB, &[]), Vec::<Value>::new());
}

#[test]
fn every_key_can_be_set_from_a_login_node() {
    let (sites, login, id) = start_job();
    let set = "set --job 123_4 -t 30m --signal USR1 --grace 5s --scope lead --on-busy kill --ignore top --fatal Xid";
    assert_eq!(login.run(ANN, set).exits(0, "").stderr, "");
    assert!(sites.iter().all(|site| site.node().status(&id.to_string())["timeout_seconds"] == 1800.0));
}

#[test]
fn an_owners_set_on_a_follower_reaches_the_lead() {
    let ([lead, follower], _, id) = start_job();
    let set =
        |site: &Site, flags: &[&str]| site.node().cli_as(ANN, &[&["set", "--job", &id.to_string()], flags].concat());
    set(&follower, &["--signal", "USR1", "--grace", "1s", "-t", &seconds(timeout())]).ok();
    assert_has(lead.node().wait_for_event(&id.to_string(), "killing")["message"].as_str().unwrap(), "sending SIGUSR1");
}

#[test]
fn another_user_gets_nothing_whatever_the_scheduler_says() {
    let (sites, login, id) = start_job();
    sites
        .iter()
        .for_each(|it| _ = it.node().cli(&["set", "--job", &id.to_string(), "-t", "1", "--on-stall", "report"]).ok());
    sites[0].node().wait_for_event(&id.to_string(), "stalled");
    for told in [Some(ANN), Some(BOB), None] {
        match told {
            Some(owner) => login.list("squeue", id, owner, "RUNNING"),
            None => std::fs::remove_file(login.commands.join("squeue.out")).unwrap(),
        }
        for words in ["status", "report", "stacks", "pause 1h --job", "set --on-stall kill --job", "ping --job"] {
            assert_eq!(login.run(BOB, &format!("{words} {id}")).exits(1, "iostall: ").stdout, "");
        }
        assert_eq!([login.run(BOB, "status --json").ok(), login.run(BOB, "events").ok()], ["[]\n", ""]);
    }
    assert_has(&login.run(ANN, &format!("status {id}")).ok(), "stalled");
    sites.iter().for_each(|site| site.job.assert_alive());
}

#[test]
fn a_silent_node_is_named_and_stops_a_change_that_needs_it() {
    let ([first, second], login, id) = start_job();
    second.node().kill();
    login.run(ANN, "status").exits(0, "n2 did not answer");
    login.run(ANN, "history").exits(0, "n2 did not answer");
    login.run(ANN, "report").exits(1, "nothing was found, but n2 did not answer");
    login.run(ANN, "set --job 123_4 -t 2h").exits(1, "nothing was changed, because n2 did not answer");
    login.run(ANN, "pause 1h --job 123_4").exits(0, "n2 did not answer");
    let status = first.node().status(&id.to_string());
    assert_eq!([&status["timeout_seconds"], &status["state"]], [&json!(3600.0), &json!("paused")]);
    assert_eq!(login.node.summary(&["--cluster"])["unanswered"], json!(["n2"]));
}

#[test]
fn a_pause_that_misses_the_deciding_node_is_an_error() {
    let ([first, _second], login, _) = start_job();
    first.node().kill();
    login.run(ANN, "pause 1h --job 123_4").exits(1, "try again: n1 did not answer");
}

#[test]
fn without_a_relay_a_user_is_told_what_a_user_can_do() {
    let told = Node::down("").cli_as(ANN, &["status", "123"]).exits(1, "ask your administrators").stderr;
    assert!(!told.contains("systemctl"), "{told}");
}
