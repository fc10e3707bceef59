//! The Python package, installed as its users install it.

use std::process::Command;

use iostall_tests::*;

fn install(job: &Job, from: &str) {
    let offline = ["--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check", "--no-cache-dir"];
    let mut pip = Command::new("/usr/bin/python3");
    finish(pip.args(["-m", "pip", "install", from, "--target"]).arg(job.dir.path()).args(offline)).ok();
    job.dir.copy("package_user.py");
}

fn with_wheel(node: &std::sync::Arc<Node>) -> Job {
    let job = Job::on(node).owned_by(ANN);
    install(&job, &std::env::var("IOSTALL_TEST_WHEEL").expect("run the tests with `cargo xtask test`"));
    job
}

/// The program hangs once it has done what it is asked to.
#[track_caller]
fn survives_until_it_hangs(job: &Job, flags: &str, part: &str) {
    let ran = job.finish(&format!("iostall {flags} run -t $T -- python3 package_user.py {part}")).exits(124, "stalled");
    assert!(job.dir.has("survived"), "{ran:#?}");
}

#[test]
fn pings_keep_a_job_alive_with_the_package_from_git_and_without_a_daemon() {
    let job = Job::shared();
    // Root runs the tests, and another user may own the checkout.
    let clone = format!("git -c safe.directory='*' clone --quiet --bare {} repository", source("").display());
    job.finish(&clone).ok();
    install(&job, &format!("git+file://{}", job.dir.join("repository").display()));
    assert!(job.dir.has("iostall/py.typed"));
    survives_until_it_hangs(&job, "--socket /nonexistent", "pings");
}

#[test]
fn pauses_nest_across_blocks_threads_and_forks() {
    survives_until_it_hangs(&with_wheel(&Node::shared()), "", "pauses");
}

#[test]
fn a_mistake_raises_and_a_refusal_only_warns() {
    survives_until_it_hangs(&with_wheel(&Node::with("limits.max-pause = '1h'")), "", "sets");
}

#[test]
fn outside_a_watched_job_it_does_nothing() {
    let job = with_wheel(&Node::shared());
    for socket in ["$IOSTALL_SOCKET", "/nonexistent"] {
        let ran = job.finish(&format!("IOSTALL_SOCKET={socket} python3 package_user.py outside")).exits(0, "");
        assert_eq!(ran.stderr, "");
    }
}
