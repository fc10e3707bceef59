//! `doctor --cluster`: which nodes are down, blind, disarmed, or unlike the rest.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::anyhow;
use detector_client::protocol::{NodeStatus, Reply, Request};

use crate::cli::cluster::Nodes;
use crate::cluster::NodesByRemark;
use crate::scheduler::Checklist;

pub fn examine(nodes: &Nodes, checklist: &mut dyn Checklist) {
    let (replies, silent) = nodes.ask(&Request::Node);
    let status = |(node, reply)| if let Reply::Node(status) = reply { Some((node, status)) } else { None };
    let statuses: Vec<(String, NodeStatus)> = replies.into_iter().filter_map(status).collect();
    let sort = |remark: &dyn Fn(&NodeStatus) -> Option<String>| {
        let mut found = NodesByRemark::default();
        for (node, status) in statuses.iter() {
            if let Some(remark) = remark(status) {
                found.add(node, &remark);
            }
        }
        found
    };
    let mut check = |subject: &str, faults: NodesByRemark, if_none: String| {
        for line in faults.lines("") {
            checklist.check(subject, Err(anyhow!(line)));
        }
        if faults.is_empty() {
            checklist.check(subject, Ok(if_none));
        }
    };
    check("down", silent, format!("none of {}", nodes.names.len()));
    let Some((version, config)) = commonest(&statuses, |it| &it.version).zip(commonest(&statuses, |it| &it.config))
    else {
        return;
    };

    let listed = |items: &[String]| Some(items.join(", ")).filter(|list| !list.is_empty());
    let unseen = |it: &NodeStatus| listed(&it.unseen_routes).map(|routes| format!("I/O by {routes} is not seen"));
    check("blind", sort(&|it| it.probe_problem.clone().or_else(|| unseen(it))), "none".into());
    let outage = |it: &NodeStatus| listed(&it.unresponsive_mounts).map(|mounts| format!("{mounts} does not answer"));
    check("mounts", sort(&outage), "all answer".into());
    let other = |it: &NodeStatus| (it.version != *version).then(|| format!("{}, and most have {version}", it.version));
    check("version", sort(&other), version.clone());
    let differing = |it: &NodeStatus| {
        let keys: BTreeSet<&String> = it.config.keys().chain(config.keys()).collect();
        let keys: Vec<String> =
            keys.into_iter().filter(|key| it.config.get(*key) != config.get(*key)).cloned().collect();
        listed(&keys).map(|keys| format!("unlike most in {keys}: copy the file, and reload"))
    };
    check("configuration", sort(&differing), "the same on all".into());

    let unchecked = sort(&|it| it.brake_problem.clone());
    for line in unchecked.lines("") {
        checklist.check("disarmed", Err(anyhow!(line)));
    }
    let disarmed = sort(&|it| it.brake.clone().filter(|_| it.brake != it.brake_problem));
    if disarmed.is_empty() && unchecked.is_empty() {
        checklist.check("disarmed", Ok("none".into()));
    }
    let dry_run = sort(&|it| it.dry_run.then(|| "nothing is killed".into()));
    let scheduler = sort(&|it| it.scheduler_problem.as_ref().map(|problem| format!("at the last call, {problem}")));
    for (subject, noted) in [("disarmed", disarmed), ("dry run", dry_run), ("scheduler", scheduler)] {
        for line in noted.lines("").iter() {
            checklist.note(subject, line);
        }
    }
}

/// Of values that are equally common, that of the first node.
fn commonest<T: Ord>(statuses: &[(String, NodeStatus)], of: fn(&NodeStatus) -> &T) -> Option<&T> {
    let mut nodes = BTreeMap::<&T, BTreeSet<&str>>::new();
    for (node, status) in statuses.iter() {
        nodes.entry(of(status)).or_default().insert(node);
    }
    nodes.into_iter().min_by_key(|(_, nodes)| (std::cmp::Reverse(nodes.len()), nodes.first().copied())).map(|it| it.0)
}
