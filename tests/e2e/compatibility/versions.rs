//! A node with another version of the node protocol is unknown, so a cluster can be upgraded node by node.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};

use hmac::{Hmac, KeyInit, Mac};
use iostall_tests::*;
use sha2::Sha256;

use super::recordings::C274325;
use crate::relay::Login;
use crate::slurm_nodes::{BOTH, allocate, new_id};
use crate::slurm_site::Site;

/// Written out here, so that a change in the daemon's code cannot change it too.
pub fn sign(parts: &[&str]) -> String {
    let mut mac = Hmac::<Sha256>::new_from_slice(&CLUSTER_KEY).unwrap();
    for part in parts {
        mac.update(&(part.len() as u64).to_be_bytes());
        mac.update(part.as_bytes());
    }
    hex::encode(mac.finalize().into_bytes())
}

/// Runs `test` while the node's daemon is replaced by one that knows only another version's path.
pub fn with_another_version_on(site: &Site, test: impl FnOnce()) {
    site.node().kill();
    let listener = TcpListener::bind(site.address()).unwrap();
    listener.set_nonblocking(true).unwrap();
    let is_over = AtomicBool::new(false);
    let refuse_all = || {
        while !is_over.load(Ordering::Relaxed) {
            match listener.accept() {
                Ok((mut stream, _)) => {
                    let _ = stream.read(&mut [0; 8192]);
                    let _ = stream.write_all(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n");
                }
                Err(_) => std::thread::sleep(span(0.01)),
            }
        }
    };
    let result = std::thread::scope(|scope| {
        scope.spawn(refuse_all);
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
        is_over.store(true, Ordering::Relaxed);
        result
    });
    if let Err(panic) = result {
        std::panic::resume_unwind(panic);
    }
}

#[test]
fn a_lead_of_the_first_version_gets_no_vote() {
    let [_, follower] = &Site::pair(["n1", "n2"], BOTH, || ());
    let question = C274325.read(follower, "nodes/silent.question.http");
    // Someone on the network could also change its path.
    for (question, status) in [(question.clone(), "404"), (question.replace("/v1/", "/v2/"), "403")] {
        let mut stream = TcpStream::connect(follower.address()).unwrap();
        stream.write_all(question.as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
    }
}

#[test]
fn a_hung_job_is_only_reported_until_its_other_node_is_upgraded() {
    let (sites @ [lead, follower], id) = (&Site::pair(["n1", "n2"], BOTH, || ()), new_id());
    allocate(sites, id, BOTH, "iostall");
    with_another_version_on(follower, || {
        follower.start_step(id, "0", "exec sleep 1000");
        lead.start_step(id, "batch", "exec sleep 1000");
        lead.reports(id, "node-lost", "does not answer");
        let lost = lead.node().wait_for_event(&id.to_string(), "node-lost");
        assert_has(lost["message"].as_str().unwrap(), "another version of iostall");
        let printed = Login::to(sites).node.cli(&["disarm", "--nodes", "n2"]).exits(1, "").stdout;
        assert_has(&printed, "n2 did not obey: it runs another version of iostall");
    });
    follower.node().start(&[]);
    lead.node().wait_for_event(&id.to_string(), "killed");
}
