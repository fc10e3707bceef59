//! The commands for a whole cluster: on a million records, and on 2,000 simulated nodes.

use std::io::{BufWriter, Write};
use std::time::Instant;

use iostall_tests::{Node, finish};
use nix::sys::resource::{UsageWho, getrusage};
use serde_json::{Value, json};

use crate::peers;

const RECORDS: u64 = 1_000_000;
const RECORDS_PER_NODE: u64 = 50;
const SUMMARY: [&str; 6] = ["summary", "--json", "--by", "user", "--try", "30m,1h,2h"];

/// Every four are the nodes of one job, and one job in fifty hangs.
pub fn record(number: u64) -> Value {
    let (job, hangs) = (number / 4, (number / 4).is_multiple_of(50));
    let verdict = json!({"reason": "no-io", "outcome": "report", "activity": "asleep", "after_seconds": 5400.125,
        "silence_seconds": 3600.5, "unknown": null, "killed": false, "recovered": false});
    let last = if hangs { 20_000.25 } else { 1.5 };
    json!({"format": 1, "time": "2026-01-02T03:04:05.678Z", "job": job.to_string(), "alias": null, "name": "train",
        "run": format!("slurm:cluster:{job}:0"), "node": format!("n{}", number % 2000), "leads": number.is_multiple_of(4),
        "within": null, "uid": job % 500, "user": format!("user{}", job % 500), "account": "physics", "partition": "gpu",
        "qos": "normal", "reservation": null, "nodes": "n[1-4]", "node_count": 4, "command": null, "end": "epilog",
        "exit_status": null, "succeeded": hangs.then_some(false), "run_seconds": 28_000.5, "time_left_seconds": null,
        "timeout_seconds": 3600.0, "counted": "any-io", "longest_gap_seconds": job % 2000, "final_silence_seconds": last,
        "longest_idle_seconds": job % 700, "final_idle_seconds": last, "suggested_timeout_seconds": 7200.0,
        "activity": "asleep", "verdicts": Vec::from_iter(hangs.then_some(verdict)), "recovered": false,
        "interrupted": false})
}

fn jobs_in(summary: &str) -> Value {
    serde_json::from_str::<Value>(summary).unwrap()["total"]["jobs"].take()
}

fn a_million_records() {
    let node = Node::down("");
    let mut file = BufWriter::new(std::fs::File::create(node.dir.join("records")).unwrap());
    // The factor is prime to the count, so that a job's records lie far apart.
    (0..RECORDS).for_each(|number| writeln!(file, "{}", record(number * 7919 % RECORDS)).unwrap());
    let size = file.into_inner().unwrap().metadata().unwrap().len() >> 20;
    let start = Instant::now();
    let summary = finish(node.command("iostall").args(SUMMARY).arg("records")).ok();
    let (took, peak) = (start.elapsed(), getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() >> 10);
    let jobs = jobs_in(&summary);
    println!(
        "{RECORDS} records of {jobs} jobs, in {size} MiB: {took:.2?} (target 10 s), at most {peak} MiB (target 500)"
    );
}

fn simulated_node(node: String, question: &Value) -> Value {
    if question["ticket"].is_null() {
        return json!({"node": node, "ticket": "ticket"});
    }
    let first = node[1..].parse::<u64>().unwrap() * RECORDS_PER_NODE;
    let reply = match question["order"]["request"]["request"]["request"].as_str().unwrap() {
        "history" => {
            json!({"reply": "history", "records": Vec::from_iter((first..first + RECORDS_PER_NODE).map(record)), "notes": []})
        }
        "node" => {
            json!({"reply": "node", "version": "1", "backend": "vfs", "hooks": [], "unseen_routes": [], "armed": true,
            "dry_run": false, "hooks_attached": true})
        }
        _ => json!({"reply": "done", "notes": []}),
    };
    json!({"node": node, "reply": reply})
}

fn two_thousand_nodes() {
    peers::with_a_thousand(simulated_node, async |cluster, _| {
        let (key, listen) = (cluster.config.key_file.display(), cluster.config.listen);
        let node = Node::down(&format!("[cluster]\nkey-file = '{key}'\nlisten = '{listen}'\nhost = '127.0.0.1'"));
        let ask = move || {
            for command in [&["disarm"][..], &["doctor"], &SUMMARY] {
                let start = Instant::now();
                let printed = node.cli(&[command, &["--config", "iostall.toml", "--nodes", "n[1-2000]"]].concat()).ok();
                let result = if command == SUMMARY { format!("{} jobs", jobs_in(&printed)) } else { printed };
                let (took, result) = (start.elapsed(), result.lines().next().unwrap());
                println!("{} of 2000 nodes: {took:.2?} (target 10 s): {result}", command[0]);
            }
        };
        tokio::task::spawn_blocking(ask).await.unwrap();
    });
}

pub fn measure() {
    a_million_records();
    two_thousand_nodes();
}
