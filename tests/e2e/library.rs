//! `libio-watchdog.so.1`, from a C program that is linked against it.

use iostall_tests::*;

/// Builds `./user` in a folder.
pub fn build_user(dir: &Scratch) {
    std::fs::copy(built("libio_watchdog.so"), dir.join("libio-watchdog.so.1")).unwrap();
    let include = format!("-I{}", source("integrations/libio-watchdog/include").display());
    dir.compile(
        "gcc",
        "library_user.c",
        "user",
        &[&include, "-pthread", "-L.", "-l:libio-watchdog.so.1", "-Wl,-rpath,$ORIGIN"],
    );
}

fn job(node: &std::sync::Arc<Node>) -> Job {
    let job = Job::on(node).owned_by(ANN);
    build_user(&job.dir);
    job
}

#[test]
fn outside_a_watchdog_it_is_not_running() {
    for node in [Node::shared(), Node::down("")] {
        assert_eq!(job(&node).finish("./user get set 5 texts").ok(), "get 1 -1\nset 1\nSuccess; Unknown error\n");
    }
}

#[test]
fn under_io_watchdog_it_sets_any_timeout() {
    let job = job(&Node::shared());
    assert_eq!(
        job.finish("io-watchdog -t 1m ./user get set 7.5 get bad").ok(),
        "get 0 60\nset 0\nget 0 7.5\nbad 2 2 2\n"
    );
}

#[test]
fn it_never_shortens_a_deadline_that_kills() {
    let job = job(&Node::shared());
    let expected = "set 0\nget 0 60\nset 0\nget 0 90\n";
    assert_eq!(job.finish("iostall run -t 1m -- ./user set 0.1 get set 90 get").ok(), expected);
    assert_eq!(job.watch(&["-t", "1m"]).finish("./user set 0.1 get set 90 get").ok(), expected);
}

#[test]
fn one_rank_cannot_cut_another_ones_long_phase_short() {
    let job = job(&Node::shared());
    job.watch(&["-t", "1m"]).start("exec sleep 1000");
    let rank = job.spawn("echo $$ > rank; exec ./user set 900 wait > asked");
    wait_until("the rank to ask", || job.dir.read("asked") == "set 0\n");
    assert_eq!(job.finish("./user set 600 set 60 get").ok(), "set 0\nset 0\nget 0 900\n");
    job.finish("kill $(cat rank)").ok();
    rank.finish();
    assert_eq!(job.finish("./user set 60 get").ok(), "set 0\nget 0 60\n", "its timeout ends with it");
}

#[test]
fn a_ping_is_progress_and_its_other_traffic_is_not() {
    let job = job(&Node::shared());
    let ran = job
        .finish("iostall run -t $T --count default,net,ipc -- ./user ping $((2 * T)) poll 1000")
        .exits(124, "stalled");
    assert_eq!(ran.stdout, "ping done\n");
}

#[test]
fn thousands_of_calls_from_threads_and_a_fork_succeed() {
    assert_eq!(job(&Node::shared()).finish("io-watchdog ./user hammer").ok(), "failures 0\n");
}

#[test]
fn a_daemon_that_hangs_up_raises_no_sigpipe() {
    let job = job(&Node::down(""));
    let listener = std::os::unix::net::UnixListener::bind(&job.node.socket).unwrap();
    finish(std::process::Command::new("chmod").arg("666").arg(&job.node.socket)).ok();
    std::thread::spawn(move || listener.incoming().take(200).for_each(drop));
    assert_eq!(job.finish(&format!("./user {}", "set 1 ".repeat(200))).ok(), "set 3\n".repeat(200));
}
