//! Plays the released clients' side of recorded conversations, and compares the daemon's replies with the release's.

use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use iostall_tests::*;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use serde_json::Value;

use super::fields::assert_kept;
use super::recordings::{C274325, json};
use crate::slurm_site::Site;

struct Connection {
    stream: BufReader<UnixStream>,
    /// Replies that came before their turn. A run's notices can overtake the reply to a request.
    unmatched: Vec<Value>,
    _caller: Running,
}

impl Connection {
    /// The daemon goes by the process that connected. That is a child in the cgroup `callers`, which then only sleeps.
    fn open(job: &Job) -> Self {
        let stream =
            UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap());
        stream.set_read_timeout(Some(span(120.0))).unwrap();
        let (descriptor, address) = (stream.as_raw_fd(), UnixAddr::new(&job.node.socket).unwrap());
        let mut caller = job.command("callers", "sleep");
        // SAFETY: the closure only makes a system call.
        unsafe { caller.arg("1000").pre_exec(move || Ok(connect(descriptor, &address)?)) };
        Self { _caller: Running::start(&mut caller), stream: BufReader::new(stream), unmatched: Vec::new() }
    }

    /// Waits for the reply that corresponds to a recorded one.
    fn reply_like(&mut self, recorded: &Value) -> Value {
        loop {
            if let Some(index) = self.unmatched.iter().position(|reply| corresponds(recorded, reply)) {
                // One batch can hold the events of several recorded ones, so it stays.
                let is_batch = recorded["reply"] == "events";
                return if is_batch { self.unmatched[index].clone() } else { self.unmatched.remove(index) };
            }
            let mut line = String::new();
            let read = self.stream.read_line(&mut line);
            assert!(matches!(read, Ok(1..)), "expected {recorded}, but got {:?} and then {read:?}", self.unmatched);
            let reply = json(&line);
            assert!(reply["reply"] != "error" || recorded["reply"] == "error", "expected {recorded}, but got {reply}");
            self.unmatched.push(reply);
        }
    }
}

fn corresponds(recorded: &Value, reply: &Value) -> bool {
    let events = |reply: &Value| -> BTreeSet<String> {
        reply["events"].as_array().into_iter().flatten().map(|event| event["event"].to_string()).collect()
    };
    recorded["reply"] == reply["reply"] && events(recorded).is_subset(&events(reply))
}

/// Returns each recorded reply with the present one.
fn play(site: &Site, conversation: &str) -> Vec<(Value, Value)> {
    let (mut connections, mut replies) = (HashMap::new(), Vec::new());
    // The daemon chooses a run's name, which later requests repeat.
    let mut run_names: Option<[String; 2]> = None;
    for line in C274325.read(site, &format!("socket/{conversation}.jsonl")).lines() {
        let entry = json(line);
        let Some(number) = entry["connection"].as_u64() else {
            assert_eq!(entry["daemon"], "restarts");
            site.node().restart();
            continue;
        };
        let connection = connections.entry(number).or_insert_with(|| Connection::open(&site.job));
        // A request is cut out of the line, so that the daemon gets the very bytes that were recorded.
        if let Some(request) = line.strip_prefix(&format!("{{\"connection\":{number},\"request\":")) {
            let request = request.strip_suffix('}').unwrap();
            let request = run_names.as_ref().map_or(request.into(), |[old, new]| request.replace(old, new));
            writeln!(connection.stream.get_mut(), "{request}").unwrap();
            continue;
        }
        let (recorded, reply) = (&entry["reply"], connection.reply_like(&entry["reply"]));
        assert_kept(recorded, &reply);
        if reply["reply"] == "started" {
            run_names = Some([recorded, &reply].map(|it| it["job"].to_string()));
        }
        replies.push((recorded.clone(), reply));
    }
    replies
}

fn site() -> Site {
    Site::new(|_| String::new())
}

#[test]
fn job_control_and_the_library() {
    let replies = play(&site(), "job-control");
    let of_kind = |kind: &'static str| replies.iter().filter(move |(recorded, _)| recorded["reply"] == kind);
    assert_eq!(of_kind("timeout").map(|(_, reply)| &reply["seconds"]).collect::<Vec<_>>(), [1200.0, 3600.0]);
    let (recorded, present) = of_kind("metrics").next().unwrap();
    for declaration in recorded["text"].as_str().unwrap().lines().filter(|line| line.starts_with("# TYPE ")) {
        assert_has(present["text"].as_str().unwrap(), declaration);
    }
}

#[test]
fn a_verdict_with_its_events_and_report() {
    let site = site();
    site.job.start_in("hung", "exec sleep 1000");
    play(&site, "verdict");
    assert!(!site.is_populated("hung"));
}

#[test]
fn doctors_query() {
    assert_eq!(play(&site(), "doctor")[0].1["armed"], true);
}

#[test]
fn a_run_that_stalls() {
    let site = site();
    let run = play(&site, "run")[0].1["job"].clone();
    assert_eq!(site.node().wait_for_event(run.as_str().unwrap(), "killed")["reason"], "no-io");
}

#[test]
fn a_run_across_a_restart() {
    let site = site();
    let run = play(&site, "run-across-restart")[0].1["job"].clone();
    assert_eq!(site.node().wait_for_event(run.as_str().unwrap(), "ended")["reason"], "exited");
}

#[test]
fn the_prolog_and_the_plugin() {
    let site = site();
    C274325.copy_spool(&site, "spool");
    for (recorded, reply) in play(&site, "slurm") {
        assert_eq!(recorded["job_option"], reply["job_option"]);
    }
    assert_eq!(site.node().wait_for_event("103.1", "watched")["reason"], "slurm-asked");
}

#[test]
fn the_recordings_hold_every_released_request() {
    let files = std::fs::read_dir(C274325.path("socket")).unwrap();
    let text: String = files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let kinds = "watch unwatch arm disarm status events report metrics node ping set pause resume timeout \
                 run join attach actions-done end slurm-sync slurm-step";
    kinds.split(' ').for_each(|kind| assert_has(&text, &format!("{{\"request\":\"{kind}\"")));
}
