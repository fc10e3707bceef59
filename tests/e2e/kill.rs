//! Whose I/O counts, and what the kill reaches.

use iostall_tests::*;

#[test]
fn a_hung_job_dies_and_its_busy_neighbour_lives() {
    let (hung, busy) = (Job::shared(), Job::shared());
    busy.start("exec workload write").watch(&[]);
    hung.watch(&[]).wait_for_state("pending");
    wait_timeouts(1.2);
    hung.dies_a_timeout_after(|| hung.start("echo started > log; exec sleep 1000").dir.wait_for("log"));
    busy.lives_for(1.0);
    let last_io = busy.status()["last_io"].take();
    assert_eq!(
        (last_io["comm"].as_str(), last_io["pid"].as_u64()),
        (Some("workload"), Some(busy.cgroup.processes()[0].into()))
    );
}

#[test]
fn a_job_that_ignores_sigterm_and_keeps_forking_does_not_escape() {
    let job = Job::shared();
    job.dir
        .write("hop", "trap '' TERM; hop() { sleep 0.1; hop & }; hop & hop & hop & while :; do (:); sleep 0.05; done");
    job.start("exec sh hop").watch(&["--signal", "TERM", "--grace", "0.5", "--count", "write"]).is_killed();
    wait_timeouts(0.5);
    assert!(job.cgroup.processes().is_empty());
}

#[test]
fn cgroups_made_later_count_however_deep() {
    let job = Job::shared();
    job.start("exec sleep 1000").watch(&[]);
    job.start_in(&["d"; 24].join("/"), "exec workload write").lives_for(2.0);
    job.dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
}

#[test]
fn nested_jobs_are_each_judged_by_their_own_policy() {
    let job = Job::shared();
    job.start_in("inner", "exec workload read").dir.wait_for("ready");
    job.start("exec sleep 1000").watch(&[]);
    let (inner, limit) = (unique("inner"), seconds(timeout() * 2));
    job.node
        .cli(&["watch", &inner, "--cgroup", &format!("{}/inner", job.cgroup.name()), "-t", &limit, "--count", "write"])
        .ok();
    job.node.wait_for_event(&inner, "killed");
    job.lives_for(0.0).is_killed();
}

#[test]
fn many_short_processes_count() {
    let job = Job::shared();
    job.start("until [ -e stop ]; do (echo x >> log); sleep 0.1; done; echo x >> log; exec sleep 1000");
    job.watch(&["--count", "write"]).lives_for(2.0).dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
}

#[test]
fn a_wait_loop_is_a_hang_but_one_with_a_heartbeat_is_not() {
    let (waiting, beating) = (Job::shared(), Job::shared());
    waiting.start("until test -f x; do sleep 0.2; done").watch(&[]);
    beating.start("until test -f x; do sleep 0.2; date > /dev/null; done").watch(&[]);
    waiting.is_killed();
    beating.lives_for(1.0);
}

#[test]
fn an_ignored_monitor_keeps_no_job_alive() {
    let jobs = [("gpu-mon*,other", true), ("gpu-mon?", false)].map(|(ignore, dies)| {
        let job = Job::shared();
        job.start("ln -s $(command -v workload) gpu-monitor; exec ./gpu-monitor write").dir.wait_for("ready");
        job.watch(&["--ignore", ignore]);
        (job, dies)
    });
    for (job, dies) in jobs {
        if dies { _ = job.is_killed() } else { _ = job.lives_for(1.0) }
    }
}

#[test]
fn only_the_target_counts() {
    // The kernel keeps 15 bytes of a name, so only the full names match this target. The second is cut inside a letter.
    for name in ["long_named_ocean_solver", "modele_d_un_océan_solver"] {
        let job = Job::shared();
        job.start(&format!("ln -s $(command -v workload) {name}; exec ./{name} write"));
        job.start("mkdir apart; cd apart; exec workload write").dir.wait_for("ready");
        job.watch(&["--target", "*_solver"]).lives_for(2.0).dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
    }
}

#[test]
fn a_target_that_matches_nothing_is_only_reported() {
    let job = Job::shared();
    job.start("exec workload write").watch(&["--target", "wrkload"]);
    assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "no process has matched its target");
    wait_timeouts(1.0);
    job.assert_alive();
}

#[test]
fn a_writer_on_a_full_disk_is_hung_and_the_errno_is_told() {
    let job = Job::shared();
    let disk = Mounted::tmpfs(&job.dir.join("disk"), "64k");
    disk.fill();
    job.start("exec 2> /dev/null; while :; do echo x >> disk/log 2>&-; sleep 0.1; done").watch(&[]);
    assert_has(job.is_killed()["message"].as_str().unwrap(), "ENOSPC");
    assert_eq!(job.report()["last_failure"]["errno"], libc::ENOSPC);
}

#[test]
fn a_killed_cgroup_that_is_used_again_is_watched_again() {
    let job = Job::shared();
    job.start("exec sleep 1000").watch(&[]).is_killed();
    job.start("exec sleep 1000");
    wait_until("a second kill", || job.events("killed").len() == 2);
}

#[test]
fn a_target_with_more_names_than_fit_is_only_reported() {
    let job = Job::shared();
    job.start(
        "for i in $(seq 40); do ln -s $(command -v workload) rank$i; ./rank$i beat 0 0 & done; touch ready; wait",
    );
    job.dir.wait_for("ready");
    job.watch(&["--target", "./*"]);
    assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "matches too many names");
}
