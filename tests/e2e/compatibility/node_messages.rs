//! The test stands in for a released node, with its recorded questions and answers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use hmac::{Hmac, KeyInit, Mac};
use iostall_tests::*;
use sha2::Sha256;

use super::fields::assert_kept;
use super::recordings::{self, json};
use crate::slurm_site::Site;

const SIGNATURE: &str = "iostall-signature";
/// The job that the recorded questions ask about.
const JOB: u32 = 104;

/// An HTTP request or response.
struct Message {
    head: String,
    body: String,
}

impl Message {
    fn read(source: impl Read) -> Self {
        let (mut source, mut message) = (BufReader::new(source), Self { head: String::new(), body: String::new() });
        while !message.head.ends_with("\r\n\r\n") {
            assert_ne!(source.read_line(&mut message.head).unwrap(), 0, "it ends early: {}", message.head);
        }
        source.take(message.header("content-length").parse().unwrap()).read_to_string(&mut message.body).unwrap();
        message
    }

    fn recorded(name: &str) -> Self {
        Self::read(std::fs::File::open(recordings::path(&format!("nodes/{name}.http"))).unwrap())
    }

    fn header(&self, name: &str) -> &str {
        let value = self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        value.unwrap_or_else(|| panic!("no {name} in {}", self.head))
    }

    fn send(&self, mut stream: &TcpStream) {
        stream.write_all(format!("{}{}", self.head, self.body).as_bytes()).unwrap();
    }

    #[track_caller]
    fn assert_like(&self, recorded: &Self) {
        assert_eq!(self.head.lines().next(), recorded.head.lines().next());
        assert_kept(&json(&recorded.body), &json(&self.body));
    }
}

/// The release's signature. It is written out here, so that a change in the daemon's code cannot change it too.
pub fn sign(parts: &[&str]) -> String {
    let mut mac = Hmac::<Sha256>::new_from_slice(&CLUSTER_KEY).unwrap();
    for part in parts {
        mac.update(&(part.len() as u64).to_be_bytes());
        mac.update(part.as_bytes());
    }
    hex::encode(mac.finalize().into_bytes())
}

/// One of the two nodes of the job. Returns it with the port that it listens on.
fn node_of_job(name: &'static str, more_config: &str) -> (Site, u16) {
    let port = free_port();
    let site = Site::named(name, Version::Present, |dir| {
        let key = dir.cluster_key();
        format!("[cluster]\nkey-file = '{key}'\nnode = '{name}'\nlisten = '127.0.0.1:{port}'\n{more_config}")
    });
    site.commands.write("NodeList", "n[1-2]");
    site.prolog(JOB, &[("SLURM_NODELIST", "n[1-2]")]);
    (site, port)
}

#[test]
fn the_tests_signature_is_the_releases() {
    for name in ["writing", "silent"] {
        let [question, answer] = ["question", "answer"].map(|part| Message::recorded(&format!("{name}.{part}")));
        assert_eq!(question.header(SIGNATURE), sign(&["question", &question.body]));
        assert_eq!(answer.header(SIGNATURE), sign(&["answer", &question.body, &answer.body]));
    }
}

#[test]
fn a_released_question_gets_a_signed_answer_with_every_released_field() {
    let (site, port) = node_of_job("n2", &format!("addresses.n1 = '127.0.0.1:{}'", free_port()));
    site.start_step(JOB, "0", "exec workload write");
    wait_until("its first I/O", || !site.node().status(&JOB.to_string())["last_io"].is_null());

    let (question, stream) = (Message::recorded("writing.question"), TcpStream::connect(("127.0.0.1", port)).unwrap());
    stream.set_read_timeout(Some(span(120.0))).unwrap();
    question.send(&stream);
    let answer = Message::read(&stream);
    answer.assert_like(&Message::recorded("writing.answer"));
    assert_eq!(answer.header(SIGNATURE), sign(&["answer", &question.body, &answer.body]));
    let answer = json(&answer.body);
    assert!(answer["node"] == "n2" && answer["has_processes"] == true, "{answer}");
}

/// If a question is waiting, checks it, and sends a recorded answer that is signed for it. The answer is aged
/// by `elapsed`, because a silence that stayed the same would mean that the job had done I/O in between.
fn answer_a_question(listener: &TcpListener, recording: &str, elapsed: Duration) -> bool {
    let Ok((stream, _)) = listener.accept() else { return false };
    stream.set_read_timeout(Some(span(120.0))).unwrap();
    let question = Message::read(&stream);
    question.assert_like(&Message::recorded(&format!("{recording}.question")));
    assert_eq!(question.header(SIGNATURE), sign(&["question", &question.body]));
    let answer = Message::recorded(&format!("{recording}.answer"));
    let mut fields = json(&answer.body);
    for age in ["silence_ms", "last_io_ms_ago"] {
        fields[age] = (fields[age].as_u64().unwrap() + elapsed.as_millis() as u64).into();
    }
    let body = fields.to_string();
    let head = answer
        .head
        .replace(answer.header(SIGNATURE), &sign(&["answer", &question.body, &body]))
        .replace(&format!("length: {}", answer.body.len()), &format!("length: {}", body.len()));
    Message { head, body }.send(&stream);
    true
}

#[test]
fn a_present_question_has_every_released_field_and_a_released_answer_decides() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let (site, _) = node_of_job("n1", &format!("addresses.n2 = '{}'", listener.local_addr().unwrap()));
    let events = |kind| site.node().events(&JOB.to_string(), kind);
    // A released answer does not say whether the job is working.
    site.node().cli(&["set", "--on-busy", "kill", "--job", &JOB.to_string()]).ok();
    site.start_step(JOB, "batch", "exec sleep 1000");
    for _ in 0..4 {
        wait_until("a question", || answer_a_question(&listener, "writing", Duration::ZERO));
    }
    assert!(events("stalled").is_empty() && events("node-lost").is_empty());
    let start = Instant::now();
    wait_until("the kill", || !answer_a_question(&listener, "silent", start.elapsed()) && !events("killed").is_empty());
    assert_eq!(site.job.cgroup.processes(), Vec::<u32>::new());
}
