//! Acting at the warning: `warn-signal`, `on-warn` and `signal-to`.

use std::io::{Read, Write};
use std::net::TcpListener;

use iostall_tests::*;

fn checkpointing(node: &std::sync::Arc<Node>, script: &str) -> Job {
    let job = Job::on(node).owned_by(ANN);
    job.dir.copy("checkpointer.py");
    job.start(script).dir.wait_for("saved.ready");
    job
}

#[test]
fn a_hung_job_saves_once_at_the_warning_and_is_still_killed() {
    let job = checkpointing(&Node::shared(), "timeout 1000 python3 checkpointer.py saved | tee log; : > broken");
    job.watch(&["--warn-signal", "USR1", "--warn-at", "50%"]).is_killed();
    assert_eq!(job.dir.read("saved"), "main\n");
    assert!(job.events("questionable").len() == 2 && !job.dir.has("broken"));
}

#[test]
fn a_job_that_does_not_handle_the_signal_is_told_so_and_lives() {
    let cases = [
        ("USR1", "bash -c 'trap : EXIT; set -e; sleep $((2 * T)); echo done'", "no process handles it"),
        ("INT", "python3 -c \"import time; time.sleep(2 * $T)\"", "it ends most programs"),
    ];
    for (signal, command, why) in cases {
        let line = format!("iostall run -t $((6 * T)) --warn-at 10% --warn-signal {signal} -- {command}");
        Job::shared().finish(&line).exits(0, &format!("SIG{signal} was not sent, because {why}"));
    }
}

#[test]
fn a_jvm_does_not_get_the_signal_that_it_keeps_for_itself() {
    let job = Job::shared();
    job.dir.write(
        "Wait.java",
        "class Wait { public static void main(String[] a) throws Exception { Thread.sleep(1000000); } }",
    );
    job.finish("iostall run -t $((3 * T)) --warn-signal USR2 -- java Wait.java")
        .exits(124, "SIGUSR2 was not sent, because no process handles it");
}

#[test]
fn a_dry_run_sends_no_signal() {
    let job = checkpointing(&Node::with("dry-run = true"), "exec python3 checkpointer.py saved");
    job.watch(&["--warn-signal", "USR1"]).is_only_reported();
    assert!(!job.dir.has("saved"));
}

#[test]
fn signal_to_chooses_among_processes_that_handle_it() {
    let other =
        "cp checkpointer.py monitor.py; python3 monitor.py other & until [ -e other.ready ]; do sleep 0.1; done";
    let job = checkpointing(&Node::shared(), &format!("{other}; exec python3 -u checkpointer.py saved"));
    job.watch(&["--signal", "USR1", "--grace", &seconds(timeout()), "--signal-to", "./check*.py"]).is_killed();
    assert_eq!([job.dir.read("saved"), job.dir.read("other")], ["main\n", ""]);

    let job = Job::shared();
    job.start("exec sleep 1000").watch(&["--signal", "TERM", "--grace", "1", "--signal-to", "typo"]).is_killed();
    assert_has(job.wait_for_event("signal-missed")["message"].as_str().unwrap(), "no process matches signal-to");
}

#[test]
fn the_sites_warning_action_runs_as_root_and_a_users_as_that_user() {
    let dir = Scratch::default();
    let note = dir
        .script("note", &format!("echo $(id -u) $IOSTALL_EVENT $IOSTALL_REASON >> {}/$(id -u)", dir.path().display()));
    let job = Job::on(&Node::with(&format!("policy.on-warn = ['{note}']"))).owned_by(ANN);
    job.finish(&format!("iostall run -t $((2 * T)) --warn-at 30% --on-warn {note} -- sleep 1000"))
        .exits(124, "stalled");
    assert_eq!(
        [dir.read("0"), dir.read(&ANN.to_string())],
        ["0 warning no-io\n".into(), format!("{ANN} warning no-io\n")]
    );
    job.watch(&["-t", "1h"]).finish("iostall set --on-warn /bin/true").exits(1, "iostall run --on-warn");
}

/// Takes one post, and returns its text. `meanwhile` runs before the answer.
fn take_post(listener: &TcpListener, meanwhile: impl FnOnce()) -> String {
    listener.set_nonblocking(true).unwrap();
    let (mut stream, mut request) = (wait_for("the post", || listener.accept().ok()).0, Vec::new());
    while !request.trim_ascii_end().ends_with(b"}") {
        let mut chunk = [0; 1024];
        let length = stream.read(&mut chunk).unwrap();
        assert_ne!(length, 0);
        request.extend(&chunk[..length]);
    }
    meanwhile();
    stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    let (head, body) = str::from_utf8(&request).unwrap().split_once("\r\n\r\n").unwrap();
    assert_has(head, "POST /hook ");
    serde_json::from_str::<serde_json::Value>(body).unwrap()["text"].as_str().unwrap().to_owned()
}

#[test]
fn the_example_posts_to_a_webhook() {
    let (job, listener) = (Job::shared(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (example, address) = (source("packaging/examples/post-to-webhook"), listener.local_addr().unwrap());
    let flags = format!("-t $((2 * T)) --warn-at 30% --name 'a \"b\"' --on-warn {}", example.display());
    let run = job.spawn(&format!("WEBHOOK_URL=http://{address}/hook iostall run {flags} -- sleep 1000"));
    assert_has(&take_post(&listener, || ()), "warning for a \"b\": no I/O for");
    assert!(!run.finish().exits(124, "stalled").stderr.contains("the action"));
}

/// The arguments of a process and of all below it.
fn arguments_below(pid: &str) -> String {
    let read = |path: std::path::PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String = threads.map(|thread| read(thread.path().join("children"))).collect();
    read(format!("/proc/{pid}/cmdline").into()) + &children.split_whitespace().map(arguments_below).collect::<String>()
}

#[test]
fn as_a_sites_action_the_example_shows_neither_its_url_nor_the_jobs_names() {
    let (dir, listener) = (Scratch::default(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (example, address) = (source("packaging/examples/post-to-webhook"), listener.local_addr().unwrap());
    let file = dir.write("url", format!("http://{address}/hook\n"));
    let job = Job::on(&Node::with(&format!("policy.action = ['{} {file}']", example.display()))).owned_by(ANN);
    job.start("exec sleep 1000").watch(&[]);
    let text = take_post(&listener, || {
        let arguments = arguments_below(&job.node.pid().to_string());
        assert!(arguments.contains("curl") && !arguments.contains(&address.to_string()), "{arguments}");
    });
    assert_eq!(text, format!("iostall verdict for {}: no-io, outcome kill", job.name));
    job.is_killed();
}
