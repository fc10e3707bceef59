//! The released commands, hooks and C library against the present daemon.

use iostall_tests::*;

use crate::library::build_user_with;
use crate::slurm_hooks::hook;
use crate::slurm_site::Site;

fn site() -> Site {
    let site = Site::new(|_| String::new());
    site.node().install(Version::Released);
    site.node().assert_daemon_is(Version::Present);
    site
}

/// The user is not root, so `run` cannot fall back on a detector of its own.
fn users_job(site: &Site) -> Job {
    Job::on(site.node()).owned_by(ANN)
}

#[test]
fn run_lives_while_it_writes_and_is_killed_when_it_hangs() {
    let job = users_job(&site());
    job.finish("iostall run -t $T -- sh -c 'exit 3'").exits(3, "");
    let mut run = job.spawn("iostall run -t $T -- workload write");
    job.dir.wait_for("ready");
    wait_timeouts(3.0);
    assert!(!run.has_ended());
    job.dir.write("stop", "");
    run.finish().exits(124, "Last I/O: write by workload");
}

#[test]
fn io_watchdog_runs_its_action() {
    let job = users_job(&site());
    let action = job.dir.script("end", "echo $IO_WATCHDOG_TARGET > fired; kill $IO_WATCHDOG_PID");
    let ran = job.finish(&format!("io-watchdog -t $T -a {action} sleep 1000"));
    assert_eq!(job.dir.read("fired"), "sleep\n", "{ran:?}");
}

#[test]
fn the_commands_understand_the_replies() {
    let Site { job, .. } = &site();
    job.start("exec workload write").watch(&[]);
    assert_has(&job.node.cli(&["status"]).ok(), &job.name);
    assert_has(&job.node.cli(&["metrics"]).ok(), "iostall_armed 1");
    job.dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
    assert_has(&job.node.cli(&["events", &job.name]).ok(), "killed");
    assert_has(&job.node.cli(&["report", &job.name]).ok(), "workload");
}

#[test]
fn the_hooks_register_and_drop_a_job() {
    let site = site();
    assert_eq!(site.prolog(1, &[]), "");
    site.start_step(1, "batch", "exec workload write");
    wait_timeouts(3.0);
    assert!(site.node().events("1", "stalled").is_empty());
    site.job.dir.write("stop", "");
    site.node().wait_for_event("1", "killed");
    assert_eq!(hook(site.node(), "epilog", 1, &[]), "");
    assert!(site.node().status("1").is_null());
}

#[test]
fn the_library_sets_the_timeout_and_pings() {
    let job = users_job(&site());
    job.node.install(Version::Present);
    build_user_with(Version::Released, &job.dir);
    assert_eq!(job.finish("./user get").ok(), "get 1 -1\n");
    assert_eq!(job.finish("iostall run -t 1m -- ./user get set 90 get").ok(), "get 0 60\nset 0\nget 0 90\n");
    let ran = job.finish("iostall run -t $T -- ./user ping $((3 * T)) poll 1000").exits(124, "stalled");
    assert_eq!(ran.stdout, "ping done\n");
}
