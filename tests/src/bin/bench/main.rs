//! `cargo xtask bench`. It prints figures beside their targets and never fails on one: the machine may be noisy.

mod calls;
mod cluster;
mod commands;
mod daemon;
mod jobs;
mod peers;
mod rests;
mod runs;
mod stacks;
mod waits;

use std::sync::Arc;
use std::time::Duration;

use iostall::bench::Backend;
use iostall_tests::Node;
use serde_json::json;

/// Hooks that are attached exactly while there is a job.
const ALWAYS_ATTACHED: &str = "rest = false\nlinger = 0";

fn main() {
    let parts: [(&str, fn()); 13] = [
        ("calls", calls::added_time),
        ("jobs", jobs::with_syscall),
        ("rests", rests::attached_shares),
        ("noise", rests::noise),
        ("sampling", daemon::sampling),
        ("verdicts", daemon::lateness),
        ("prolog", daemon::prolog),
        ("peers", peers::ask_a_thousand),
        ("stacks", stacks::measure),
        ("waits", waits::measure),
        ("commands", commands::measure),
        ("cluster", cluster::measure),
        ("scale", daemon::scale),
    ];
    let chosen: Vec<String> = std::env::args().skip(1).collect();
    if chosen == [rests::FIXED_LOOPS] {
        return rests::time_fixed_loops();
    }
    let in_guest: [(&str, fn()); 2] = [("calls", calls::instructions), ("jobs", jobs::with_vfs)];
    let parts = if std::env::var_os("IOSTALL_TEST_GUEST").is_some() { &in_guest[..] } else { &parts };
    assert!(
        chosen.iter().all(|name| parts.iter().any(|(part, _)| part == name)),
        "the parts are {:?}",
        parts.iter().map(|it| it.0).collect::<Vec<_>>()
    );
    for (name, measure) in parts.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|it| it == name)) {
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

fn node_with(backend: Backend, config: &str) -> Arc<Node> {
    let node = Node::down(config);
    node.start(&["--backend", &backend.to_string()]);
    node
}

fn syscall_node(config: &str) -> Arc<Node> {
    node_with(Backend::Syscall, config)
}

fn cpu_time(pid: u32) -> Duration {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32));
    clock.and_then(nix::time::clock_gettime).unwrap().into()
}
