//! `cargo xtask bench`. It prints figures beside their targets and never fails on one: the machine may be noisy.

mod calls;
mod cluster;
mod daemon;
mod peers;
mod stacks;

use iostall_tests::Node;
use serde_json::json;

fn main() {
    let parts: [(&str, fn()); 9] = [
        ("calls", calls::added_time),
        ("resting", calls::resting),
        ("fio", calls::fio),
        ("verdicts", daemon::lateness),
        ("prolog", daemon::prolog),
        ("peers", peers::ask_a_thousand),
        ("stacks", stacks::measure),
        ("cluster", cluster::measure),
        ("scale", daemon::scale),
    ];
    let chosen: Vec<String> = std::env::args().skip(1).collect();
    if chosen == ["instructions"] {
        return calls::instructions();
    }
    assert!(
        chosen.iter().all(|name| parts.iter().any(|(part, _)| part == name)),
        "the parts are {:?}",
        parts.map(|it| it.0)
    );
    for (name, measure) in parts.into_iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|it| it == name))
    {
        println!("\n== {name}");
        measure();
    }
}

fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// The median, and the quartiles in brackets.
fn spread(values: &[f64], digits: usize) -> String {
    let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(values, share));
    format!("{median:.digits$} [{low:.digits$}, {high:.digits$}]")
}

fn watch(node: &Node, job: &str, cgroup: &std::path::Path, timeout: &str) {
    let reply = node.ask(&json!({"request": "watch", "job": job, "cgroup": cgroup, "policy": {"timeout": timeout}}));
    assert_eq!(reply["reply"], "done", "{reply}");
}

fn unwatch(node: &Node, job: &str) {
    node.ask(&json!({"request": "unwatch", "job": job}));
}

fn syscall_node(config: &str) -> std::sync::Arc<Node> {
    let node = Node::down(config);
    node.start(&["--backend", "syscall"]);
    node
}
