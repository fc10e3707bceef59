//! How long each command that users call takes, on a node with little and on one with much.

use std::time::Instant;

use iostall_tests::{Job, Node, finish};

use crate::cluster::record;
use crate::{spread, watch};

const RECORDS_PER_FILE: u64 = 5000;
const COMMANDS: [&str; 12] = [
    "run -- true",
    "status",
    "status --json",
    "events",
    "stacks 0",
    "set --job 0 -t 2h",
    "pause --job 0 1s",
    "metrics",
    "history",
    "history --json",
    "history 7",
    "summary",
];

pub fn measure() {
    for (jobs, records) in [(1, 40), (1000, 100_000)] {
        println!("with {jobs} jobs and {records} records");
        let node = Node::down("");
        for first in (0..records).step_by(RECORDS_PER_FILE as usize) {
            let lines = (first..records.min(first + RECORDS_PER_FILE)).map(|number| format!("{}\n", record(number)));
            node.dir.write(&format!("state/history/{:08}.jsonl", first / RECORDS_PER_FILE), lines.collect::<String>());
        }
        node.start(&[]);
        let job = Job::on(&node);
        job.start_in("0", "exec sleep 1000");
        for name in (0..jobs).map(|number: u32| number.to_string()) {
            watch(&node, &name, &job.cgroup.make(&name), "1h");
        }
        COMMANDS.iter().for_each(|arguments| time(&Job::on(&node), arguments));
    }
}

fn time(caller: &Job, arguments: &str) {
    let once = |_| {
        let start = Instant::now();
        let status = caller.command("", "iostall").args(arguments.split(' ')).output().unwrap().status;
        assert!(status.success(), "{arguments}");
        start.elapsed().as_secs_f64() * 1000.0
    };
    let times: Vec<f64> = (0..7).map(once).collect();
    let mut under_time = caller.command("", "time");
    let said = finish(under_time.args(["--format=%M", "iostall"]).args(arguments.split(' '))).stderr;
    let peak: f64 = said.lines().last().unwrap().parse().unwrap();
    println!("  {arguments:24} {} ms, {:.0} MiB", spread(&times, 1), peak / 1024.0);
}
