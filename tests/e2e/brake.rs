//! `disarm` for a while, the brake file, and both orders for a whole cluster.

use std::io::{Read, Write};
use std::net::TcpStream;

use iostall_tests::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::compatibility::versions::{sign, with_another_version_on};
use crate::relay::Login;
use crate::slurm_nodes::BOTH;
use crate::slurm_site::Site;

fn is_armed(node: &Node) -> bool {
    node.metric("iostall_armed") == Some(1.0)
}

#[track_caller]
fn hung_job_is_spared(job: &Job, why: &str) {
    let verdict = job.start("exec sleep 1000").watch(&[]).is_only_reported();
    assert_has(verdict["message"].as_str().unwrap(), why);
}

#[test]
fn a_timed_disarm_outlasts_a_restart_and_a_shorter_one_and_then_ends() {
    let job = Job::on(&Node::with(""));
    job.node.cli(&["disarm", "--for", "0"]).exits(2, "more than 0");
    job.node.cli(&["disarm", "--for", "1h", "--reason", "new\x1b firmware"]).exits(0, "disarmed for 1h");
    job.node.cli(&["disarm", "--for", "1ms"]).exits(0, "for 1ms\niostall: it was already disarmed for longer");
    job.node.restart();
    job.node.cli(&["status"]).exits(0, "this node is disarmed (new\\u{1b} firmware, until 20");
    hung_job_is_spared(&job, "disarmed (new\\u{1b} firmware, until 20");
    job.node.cli(&["arm"]).ok();
    job.is_killed();

    job.node.cli(&["disarm", "--for", &seconds(timeout())]).ok();
    Job::on(&job.node).start("exec sleep 1000").watch(&[]).is_killed();
    job.node.restart();
    assert!(is_armed(&job.node));
}

#[test]
fn nothing_is_killed_while_the_brake_file_exists_or_its_folder_is_missing() {
    let shared = Scratch::default();
    let job = Job::on(&Node::with(&format!("brake-file = '{}'", shared.join("mount/brake").display())));
    hung_job_is_spared(&job, "cannot be checked: its folder does not open");
    std::fs::rename(shared.write("staged/brake", "").trim_end_matches("/brake"), shared.join("mount")).unwrap();
    hung_job_is_spared(&Job::on(&job.node), "mount/brake exists");
    job.node.cli(&["arm"]).exits(0, "nothing is killed yet, because the brake file");
    job.lives_on();
    std::fs::remove_file(shared.join("mount/brake")).unwrap();
    job.is_killed();
}

#[test]
fn a_brake_file_counts_at_the_next_verdict_and_its_removal_leaves_a_disarm() {
    let shared = Scratch::default();
    let job = Job::on(&Node::with(""));
    job.node.dir.write("iostall.toml", format!("brake-file = '{}'", shared.join("brake").display()));
    job.node.signal(Signal::SIGHUP);
    wait_until("the first check", || job.node.log().contains("the brake file is gone"));
    shared.write("brake", "");
    hung_job_is_spared(&job, "brake exists");
    job.node.cli(&["disarm"]).ok();
    std::fs::remove_file(shared.join("brake")).unwrap();
    wait_until("the next check", || job.node.log().matches("the brake file is gone").count() == 2);
    job.lives_on();
    job.node.cli(&["arm"]).ok();
    job.is_killed();
}

#[test]
fn a_brake_file_on_a_dead_mount_holds_the_node() {
    unshare_mounts();
    let shared = Scratch::default();
    let _fuse = Fuse::dead(&shared.join("dead"));
    let path = shared.join("dead/folder/brake");
    let node = Node::with(&format!("brake-file = '{}'\nmount-timeout = 0.5\ndisregard-mounts = ['*']", path.display()));
    hung_job_is_spared(&Job::on(&node), "cannot be checked");
}

#[test]
fn the_cluster_is_disarmed_and_armed_and_those_who_did_not_obey_are_named() {
    let sites @ [first, second] = &Site::pair(["n1", "n2"], BOTH, || ());
    let login = Login::to(sites);
    login.node.cli_as(ANN, &["disarm", "--cluster"]).exits(1, "only root");
    login.node.cli(&["disarm"]).exits(1, "add --cluster");
    assert_eq!(login.node.cli(&["disarm", "--cluster", "--reason", "a drill"]).ok(), "2 of 2 nodes disarmed\n");
    assert_has(&login.node.cli(&["doctor", "--cluster"]).ok(), "note  disarmed       n[1-2]: a drill");
    hung_job_is_spared(&first.job, "a drill");

    second.node().kill();
    let printed = login.node.cli(&["arm", "--cluster"]).exits(1, "").stdout;
    assert_has(&printed, "1 of 2 nodes armed\nn2 did not obey: Connection refused");
    first.job.is_killed();
    assert_has(&login.node.cli(&["doctor", "--cluster"]).exits(1, "").stdout, "FAIL  down           n2: Connection");
    second.node().start(&["--dry-run"]);
    assert!(!is_armed(second.node()));
    assert_has(
        &login.node.cli(&["arm", "--nodes", "n2"]).ok(),
        "1 of 1 nodes armed\nn2: the daemon is still in a dry run",
    );
    assert_has(&login.node.cli(&["doctor", "--cluster"]).exits(1, "").stdout, "n2: unlike most in dry-run:");

    let config = first.node().dir.read("iostall.toml");
    first.node().dir.write("iostall.toml", format!("brake-file = '/nowhere/brake'\n{config}"));
    first.node().signal(Signal::SIGHUP);
    let fault = "FAIL  disarmed       n1: the brake file /nowhere/brake cannot be checked";
    wait_until("the doctor's finding", || login.node.cli(&["doctor", "--cluster"]).stdout.contains(fault));
}

#[test]
fn the_doctor_names_a_blind_node_and_one_of_another_version() {
    let sites @ [first, second] = &Site::pair(["n1", "n2"], BOTH, || ());
    first.node().kill();
    first.node().start_on_kernel_without("btf_trace_io_uring_complete", &["--backend", "syscall"]);
    with_another_version_on(second, || {
        let printed = Login::to(sites).node.cli(&["doctor", "--cluster"]).exits(1, "").stdout;
        assert_has(&printed, "n2: it runs another version of iostall");
        assert_has(&printed, "FAIL  blind          n1: I/O by io-uring is not seen");
    });
}

fn post(site: &Site, body: &str, signature: &str) -> Value {
    let (mut stream, mut answer) = (TcpStream::connect(site.address()).unwrap(), String::new());
    let head =
        format!("POST /v2/question HTTP/1.1\r\niostall-signature: {signature}\r\ncontent-length: {}", body.len());
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    let answer = answer.split_once("\r\n\r\n").unwrap().1;
    serde_json::from_str::<Value>(answer).map_or(json!({"refusal": answer}), |mut it| it["answer"].take())
}

#[test]
fn an_order_that_is_forged_replayed_held_back_or_for_another_node_is_not_obeyed() {
    let [first, second] = &Site::pair(["n1", "n2"], BOTH, || ());
    let signed = |site, body: &str| post(site, body, &sign(&["/v2/question", "question", body]));
    let prepare = |uid: u32, request: Value| {
        let order = json!({"request": {"uid": uid, "request": request}});
        let mut question = json!({"nonce": unique("nonce"), "node": "n1", "order": order, "sent": 0});
        question["ticket"] = signed(first, &question.to_string())["ticket"].take();
        question.to_string()
    };
    let arm = || prepare(0, json!({"request": "arm"}));
    let disarm_both = || [first, second].iter().for_each(|site| _ = site.node().cli(&["disarm"]).ok());
    disarm_both();
    let order = arm();
    assert_has(&post(first, &order, &sign(&["/v2/question", "question", "other"])).to_string(), "not signed");
    assert_has(&signed(second, &order).to_string(), "late, or for a second time");
    assert_has(&signed(first, &prepare(ANN, json!({"request": "arm"}))).to_string(), "only root");
    assert!(!is_armed(first.node()) && !is_armed(second.node()));
    assert_eq!(signed(first, &order)["reply"]["reply"], "done");
    assert!(is_armed(first.node()));

    let held_back = arm();
    disarm_both();
    assert_has(&signed(first, &order).to_string(), "late, or for a second time");
    assert_has(&signed(first, &held_back).to_string(), "overtaken");
    assert!(!is_armed(first.node()));
    for request in [
        json!({"request": "watch", "job": "x", "cgroup": first.job.cgroup.path}),
        json!({"request": "set", "job": "x", "policy": {"action": "/bin/true"}}),
    ] {
        assert_has(&signed(first, &prepare(0, request)).to_string(), "no such request from another machine");
    }
}
