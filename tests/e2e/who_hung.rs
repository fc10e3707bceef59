//! Real parallel programs, and the rank and line that are named when they hang.

use std::sync::{Mutex, MutexGuard, PoisonError};

use iostall_tests::*;
use serde_json::{Value, json};

use crate::stacks::stacks_of;

pub const MPIRUN: &str =
    "nice mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca plm_rsh_agent false";

/// Several of these at once would starve the other tests.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the report, as JSON and as text.
fn hang(job: &Job, script: &str) -> (Value, String) {
    let _turn = take_turn();
    job.start(script).dir.wait_for("ready");
    job.watch(&[]).is_killed();
    (job.report(), job.node.cli(&["report", &job.name]).ok())
}

fn torchrun(ranks: u32, fault: &str) -> (Value, String) {
    let job = Job::shared().owned_by(ANN);
    job.dir.copy("train.py");
    // On Python 3.11, torchrun 1.13 fails with the default of 0 for --redirects and --tee.
    let flags =
        format!("--redirects=1 --tee=1 --nproc_per_node={ranks} --master_addr=127.0.0.1 --master_port={}", free_port());
    hang(&job, &format!("USER=ann GLOO_SOCKET_IFNAME=lo TMPDIR=$PWD exec nice torchrun {flags} train.py {fault}"))
}

fn mpirun(fault: &str, flags: &[&str]) -> (Value, String) {
    let job = Job::shared();
    job.dir.compile("mpicc", "wrong_call.c", "solver", flags);
    hang(&job, &format!("exec {MPIRUN} -n 4 ./solver {fault}"))
}

/// Each group's ranks, innermost line, call, and whether it is a suspect.
pub fn places(report: &Value) -> Value {
    let place = |group: &Value| json!([group["ranks"], group["frames"][0]["line"], group["call"], group["suspect"]]);
    report["groups"].as_array().unwrap().iter().map(place).collect()
}

#[test]
fn the_rank_that_skips_a_collective_is_named_and_no_idle_worker() {
    let (report, text) = torchrun(4, "skip");
    let [odd, usual] = ["odd", "usual"].map(|word| line_marked("train.py", word));
    assert_eq!(
        places(&report),
        json!([[[1], odd, "barrier", true], [[0, 2, 3], usual, "all_reduce", false]]),
        "{text}"
    );
    assert_has(
        text.lines().nth(2).unwrap(),
        &format!("rank 1        train.py:{odd}  barrier     <- differs from the other 3"),
    );
    assert_eq!(report["groups"][0]["helpers"], json!([]), "{text}");
    assert!(report["groups"][1]["idle_helpers"].as_u64() >= Some(12), "{text}");
}

#[test]
fn a_deadlocked_worker_is_shown_under_its_rank() {
    let (report, text) = torchrun(2, "worker");
    let [loader, usual, deadlock] = ["loader", "usual", "deadlock"].map(|word| line_marked("train.py", word));
    assert_eq!(places(&report), json!([[[1], loader, "__next__", true], [[0], usual, "all_reduce", false]]), "{text}");
    let helpers = report["groups"][0]["helpers"].as_array().unwrap();
    assert_eq!((helpers.len(), &helpers[0]["frames"][0]["line"]), (1, &json!(deadlock)), "{text}");
    assert_has(text.lines().nth(3).unwrap(), &format!("1 helper   train.py:{deadlock}  "));
}

#[test]
fn nobody_is_named_when_all_ranks_wait_alike() {
    let (report, text) = torchrun(2, "alike");
    assert_eq!(places(&report), json!([[[0, 1], line_marked("train.py", "alike"), "recv", false]]), "{text}");
    let (report, text) = mpirun("none", &["-g", "-O2"]);
    assert_eq!(
        places(&report),
        json!([[[0, 1, 2, 3], line_marked("wrong_call.c", "alike"), "MPI_Recv", false]]),
        "{text}"
    );
    assert_has(&text, "all 4 ranks are alike, so none stands out");
}

#[test]
fn the_mpi_rank_in_the_wrong_call_is_named_however_it_was_compiled() {
    let [odd, usual, caller] = ["odd", "usual", "caller"].map(|word| line_marked("wrong_call.c", word));
    for flags in [["-g", "-O0"], ["-g", "-O2"]] {
        let (report, text) = mpirun("recv", &flags);
        assert_eq!(
            places(&report),
            json!([[[3], odd, "MPI_Recv", true], [[0, 1, 2], usual, "MPI_Allreduce", false]]),
            "{text}"
        );
        let outer = &report["groups"][0]["frames"][1];
        assert_eq!([&outer["function"], &outer["line"]], [&json!("main"), &json!(caller)], "{text}");
    }
    let (report, text) = mpirun("recv", &["-O2", "-s"]);
    assert_eq!(
        places(&report),
        json!([[[3], null, "MPI_Recv", true], [[0, 1, 2], null, "MPI_Allreduce", false]]),
        "{text}"
    );
    assert_has(text.lines().nth(2).unwrap(), "solver+0x");
}

#[test]
fn a_rank_in_a_loop_is_named_only_once_the_job_is_to_die() {
    let _turn = take_turn();
    let job = Job::shared();
    job.dir.compile("mpicc", "wrong_call.c", "solver", &["-g"]);
    job.start(&format!("exec {MPIRUN} -n 4 ./solver loop")).dir.wait_for("ready");
    // It counts, so it may be the one rank with work left.
    job.watch(&[]).is_only_reported();
    assert_blames_nobody(&stacks_of(&job));

    job.watch(&["--on-busy", "kill"]).is_killed();
    let (report, text) = (job.report(), job.node.cli(&["report", &job.name]).ok());
    let first = &report["groups"][0];
    assert_eq!(json!([first["ranks"], first["moving"], first["suspect"]]), json!([[3], true, true]), "{text}");
    assert_has(&text, "running in exchange");
}

#[track_caller]
fn assert_blames_nobody(stacks: &Value) {
    let groups = stacks["groups"].as_array().unwrap();
    assert!(!groups.is_empty() && groups.iter().all(|group| group["suspect"] != true), "{stacks}");
}

#[test]
fn lammps_finishes_a_silent_run_and_no_rank_of_it_is_blamed() {
    let _turn = take_turn();
    let job = Job::shared();
    std::fs::copy(source("tests/jobs/programs/melt.lmp"), job.dir.join("melt.lmp")).unwrap();
    let lammps = format!("{MPIRUN} --mca mpi_yield_when_idle 1 -n 2 lmp -in melt.lmp -var seconds $((8 * T))");
    let mut run = job.spawn(&format!("exec iostall run -t $((2 * T)) --name {} -- {lammps}", job.name));
    job.dir.wait_for("ready");
    while !run.has_ended() && job.events("stalled").is_empty() {
        assert_blames_nobody(&stacks_of(&job));
        wait_timeouts(0.2);
    }
    let told = run.finish().exits(0, "lmp is computing").stderr;
    assert!(told.contains("on-busy=kill") && !told.contains("differs"), "{told}");
}

#[test]
fn so_is_the_odd_rank_in_fortran_and_in_mpi4py() {
    let job = Job::shared();
    job.dir.compile("mpifort", "wrong_call.f90", "solver", &["-g", "-O2"]);
    let (report, text) = hang(&job, &format!("exec {MPIRUN} -n 3 ./solver"));
    let first = &report["groups"][0];
    assert_eq!(
        json!([first["ranks"], first["frames"][0]["line"]]),
        json!([[1], line_marked("wrong_call.f90", "odd")]),
        "{text}"
    );
    assert!(first["suspect"] == true && first["call"].as_str().unwrap().to_lowercase() == "mpi_recv", "{text}");

    let job = Job::shared();
    let lines = "from mpi4py.MPI import COMM_WORLD as world\nworld.Barrier(); open('ready', 'w')\n\
                 if world.rank == 2: world.Recv(bytearray(1))\nworld.Barrier()";
    job.dir.write("solve.py", lines);
    let (report, text) = hang(&job, &format!("exec {MPIRUN} -n 3 python3 solve.py"));
    assert_eq!(places(&report), json!([[[2], 3, "MPI_Recv", true], [[0, 1], 4, "MPI_Barrier", false]]), "{text}");
}

#[test]
fn ranks_are_found_that_have_only_a_number_on_their_node() {
    let rank = "import sys, time\nif 'odd' in sys.argv: time.sleep(1000)\nopen('ready', 'w'); time.sleep(1000)";
    let starts = [
        "python3 rank.py --local_rank=0 & python3 rank.py --local_rank 1 odd & python3 rank.py --local_rank=2",
        "export WORLD_SIZE=3; LOCAL_RANK=0 python3 rank.py & LOCAL_RANK=1 python3 rank.py odd & LOCAL_RANK=2 python3 rank.py",
    ];
    for start in starts {
        let job = Job::shared();
        job.dir.write("rank.py", rank);
        let (report, text) = hang(&job, start);
        let ranks: Vec<Value> =
            places(&report).as_array().unwrap().iter().map(|it| json!([it[0], it[1], it[3]])).collect();
        assert_eq!(ranks, [json!([[1], 2, true]), json!([[0, 2], 3, false])], "{text}");
    }
}

#[test]
fn of_a_pool_only_the_worker_in_the_users_code_is_shown_and_the_script_is_named() {
    let job = Job::shared();
    let lines = "import multiprocessing, time\ndef fit(number):\n    if number == 5: open('ready', 'w'); time.sleep(1000)\n\
                 if __name__ == '__main__': multiprocessing.get_context('spawn').Pool(3).map(fit, range(9), 1)";
    job.dir.write("grid.py", lines);
    let (report, text) = hang(&job, "exec python3 grid.py");
    let (groups, helpers) = (report["groups"].as_array().unwrap(), report["groups"][0]["helpers"].as_array().unwrap());
    assert_eq!(
        json!([groups.len(), groups[0]["script"], helpers.len(), helpers[0]["frames"][0]["line"]]),
        json!([1, "grid.py", 1, 3]),
        "{text}"
    );
    assert_has(&text, "grid.py waiting in");
}
