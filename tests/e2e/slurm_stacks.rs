//! Stacks and chosen signals across two real daemons, and the requeue that avoids a node.

use iostall_tests::*;
use serde_json::json;

use crate::slurm_nodes::{BOTH, new_id};
use crate::slurm_site::Site;
use crate::stacks::{RANK_SCRIPT, start_ranks};
use crate::who_hung::places;

/// Root's, since the steps run as root.
fn allocate(sites: &[Site; 2], id: u32, comment: &str) {
    for site in sites {
        site.prolog(id, &[("SLURM_NODELIST", BOTH), ("SLURM_JOB_COMMENT", comment), ("SLURM_JOB_UID", "0")]);
    }
}

/// Rank 1, the odd one, is on the second node.
fn start_four_ranks(sites: &[Site; 2], id: u32) {
    for (site, step, ranks) in [(&sites[0], "batch", "0 2"), (&sites[1], "0", "1 3")] {
        site.job.dir.write("secret.py", RANK_SCRIPT);
        site.start_step(id, step, &start_ranks(ranks, 4));
        ranks.split(' ').for_each(|rank| site.job.dir.wait_for(&format!("ready-{rank}")));
    }
}

#[test]
fn the_owner_is_told_who_hung_on_the_other_node_and_slurms_record_is_not() {
    let (sites @ [first, second], id) = (&Site::pair(["n1", "n2"], BOTH, || ()), new_id());
    start_four_ranks(sites, id);
    allocate(sites, id, "iostall:timeout=1h");
    wait_until("the other node's view", || second.node().cli(&["stacks"]).stdout.contains("rank 1 on n2"));
    sites
        .iter()
        .for_each(|site| _ = site.node().cli(&["set", "--job", &id.to_string(), "-t", &seconds(timeout())]).ok());
    first.node().wait_for_event(&id.to_string(), "killed");
    let report = first.node().report(&id.to_string());
    assert_eq!(places(&report), json!([[[1], 3, null, true], [[0, 2, 3], 4, null, false]]));
    let lines = format!("Killing it.\nscontrol notify {id} iostall: rank 1 on n2 secret.py:3");
    assert_has(&first.commands.read("calls"), &lines);
    assert!(!first.commands.read("arguments").contains("secret.py"));
    assert!(!first.commands.read(&format!("admin_comment-{id}")).contains("secret.py"));
}

#[test]
fn a_requeue_avoids_the_suspects_node_only_where_the_site_allows_it_and_has_another() {
    for (allowed, partition, updates) in [(true, "n[1-3]", 1), (true, "n[1-2]", 0), (false, "n[1-3]", 0)] {
        let (sites @ [first, _], id) = (&Site::pair(["n1", "n2"], BOTH, || ()), new_id());
        let config = first
            .node()
            .dir
            .read("iostall.toml")
            .replace("[slurm]", &format!("[slurm]\navoid-suspect-node = {allowed}"));
        first.node().dir.write("iostall.toml", config);
        first.node().restart();
        first.commands.script("sinfo", &format!("echo '{partition}'"));
        first.commands.write("short-format", "PENDING|2|n9||main\n");
        start_four_ranks(sites, id);
        allocate(sites, id, "iostall:on-stall=requeue");
        wait_until("the requeue", || first.calls("scontrol requeue") == 1);
        if allowed {
            wait_until("the decision", || first.node().log().contains("run on n2 again"));
        } else {
            wait_timeouts(2.0);
        }
        assert_eq!(first.calls("ExcNodeList=n9,n2"), updates, "{}", first.node().log());
    }
}

#[test]
fn chosen_signals_reach_the_other_node_without_slurm() {
    let (sites @ [first, second], id) = (&Site::pair(["n1", "n2"], BOTH, || ()), new_id());
    second.job.dir.copy("checkpointer.py");
    second.start_step(id, "0", "python3 checkpointer.py saved | cat; : > broken");
    first.start_step(id, "batch", "exec sleep 1000");
    second.job.dir.wait_for("saved.ready");
    allocate(sites, id, "iostall:warn-signal=USR1,warn-at=50%,signal=USR1,grace=2,signal-to=checkpointer.py");
    first.node().wait_for_event(&id.to_string(), "killed");
    assert_eq!(second.job.dir.read("saved"), "main\nmain\n");
    assert!(first.calls("--signal=10") == 0 && !second.job.dir.has("broken"));
}
