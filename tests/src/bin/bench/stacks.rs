//! How long it takes to read the stacks of 128 ranks, and to merge those of 1,000 nodes.

use std::time::{Duration, Instant};

use iostall::bench::{Answer, Merger, Movement, Order, Peer, PeerGroup};
use iostall_tests::*;
use serde_json::{Value, json};

use crate::{peers, spread, syscall_node};

const RANKS: usize = 128;
/// Each rank forks four workers.
const PYTHON: &str = "import multiprocessing, os, time
pool = multiprocessing.get_context('fork').Pool(4)
open('ready-' + os.environ['RANK'], 'w')
if os.environ['RANK'] == '127': time.sleep(1000)
time.sleep(1000)";

pub fn measure() {
    let node = syscall_node("");
    let job = Job::on(&node);
    job.dir.write("train.py", PYTHON);
    job.start(&format!("for rank in $(seq 0 127); do RANK=$rank WORLD_SIZE={RANKS} python3 train.py & done; wait"));
    (0..RANKS).for_each(|rank| job.dir.wait_for(&format!("ready-{rank}")));
    time_reading(job, "Python ranks with four workers each");

    let job = Job::on(&node);
    job.dir.compile("mpicc", "wrong_call.c", "solver", &["-g", "-O2"]);
    let flags = "--allow-run-as-root --oversubscribe --mca btl self,vader --mca plm_rsh_agent false";
    job.start(&format!("exec mpirun {flags} -n {RANKS} ./solver recv")).dir.wait_for("ready");
    time_reading(job, "Open MPI ranks that spin");
    merge();
}

fn time_reading(job: Job, what: &str) {
    job.watch(&["-t", "1h"]);
    std::thread::sleep(Duration::from_secs(3));
    let read = |_| {
        let start = Instant::now();
        let reply = job.node.ask(&json!({"request": "stacks", "job": job.name}));
        let (groups, is_whole) = (&reply["groups"], reply["left_out"] == json!([]));
        let is_right =
            groups[0]["ranks"] == json!([RANKS - 1]) && groups[0]["suspect"] == true && groups[1]["count"] == RANKS - 1;
        (start.elapsed().as_secs_f64(), is_whole && is_right)
    };
    let (times, right): (Vec<f64>, Vec<bool>) = (0..9).map(read).unzip();
    let right = right.iter().filter(|it| **it).count();
    println!("{RANKS} {what}: {} s, whole and right in {right} of 9 (target 10 s)", spread(&times, 2));
}

/// 128 ranks in four places, each 24 frames deep in the user's code and as many in libraries. Node 777 has an odd one.
fn simulated_node(node: String) -> Value {
    let number: usize = node[1..].parse().unwrap();
    let frame = |line| json!({"function": "exchange_halo_cells", "file": "/home/ann/project/src/solver/halo.f90", "line": line});
    let group = |ranks: Vec<usize>, place: usize| {
        let frames: Vec<Value> = (place..place + 24).map(frame).collect();
        json!({"count": ranks.len(), "ranks": ranks, "frames": frames, "library_frames": frames, "communicates": place < 4})
    };
    let mut ranks: Vec<usize> = (number * RANKS..(number + 1) * RANKS).collect();
    let mut groups = Vec::from_iter((number == 777).then(|| group(ranks.split_off(RANKS - 1), 9)));
    groups.extend(ranks.chunks(RANKS / 4).enumerate().map(|(place, ranks)| group(ranks.into(), place)));
    json!({"node": node, "answer": {"stacks": {"groups": groups, "numbering": {"world_size": 1000 * RANKS}}}})
}

fn merge() {
    peers::with_a_thousand(
        |node, _| simulated_node(node),
        async |cluster, nodes| {
            let (start, mut merger) = (tokio::time::Instant::now(), Merger::default());
            let (order, deadline) = (Order::ReadStacks { within_ms: 9000 }, start + Duration::from_secs(60));
            let group = PeerGroup { cluster: Some(cluster), peers: Peer::all(&Default::default(), nodes) };
            let take = |node: &str, answer| match answer {
                Ok(Answer::Stacks(stacks)) => merger.add(node, stacks),
                other => panic!("{other:?}"),
            };
            group.order(&order, deadline, take).await;
            let stacks = merger.finish(true, Movement::GetsNowhere);
            let (first, message) = (&stacks.groups[0], simulated_node("n777".into()).to_string());
            println!(
                "1000 nodes of {RANKS} ranks, in messages of {} KiB: {:.2?}, naming {:?} on {:?} (target 10 s)",
                message.len() / 1024,
                start.elapsed(),
                first.suspect.then_some(&first.ranks),
                first.nodes
            );
        },
    );
}
