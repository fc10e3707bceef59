//! Real programs, healthy and hung.

use iostall_tests::*;

/// They take longer to start than a script does.
fn patient(job: &Job, flags: &[&str]) {
    job.watch(&[&["-t", &seconds(timeout() * 2)], flags].concat());
}

/// The script gets to its end, although that takes longer than the timeout, and the job is killed when it then hangs.
/// It is watched once it has made `first_file`: on a crowded guest, a program can compute for a timeout as it starts.
fn finishes_before_it_is_killed(job: &Job, script: &str, first_file: &str) {
    job.start(&format!("{script} && echo > finished; exec sleep 1000")).dir.wait_for(first_file);
    patient(job, &[]);
    job.is_killed();
    assert!(job.dir.has("finished"), "{}\n{}", job.report(), job.dir.read("fio.log"));
}

fn fio(engine: &str) {
    let jobs = ["randread", "randwrite"].map(|direction| {
        let script = format!(
            "fio --name=f --size=16m --rw={direction} --ioengine={engine} --thinktime=100ms --runtime=$((4 * T)) --output=fio.log --eta=never"
        );
        std::thread::spawn(move || finishes_before_it_is_killed(&Job::shared(), &script, "f.0.0"))
    });
    jobs.into_iter().for_each(|job| job.join().unwrap());
}

macro_rules! fio_engines {
    ($($name:ident $engine:literal,)+) => {
        $(#[test]
        fn $name() {
            fio($engine);
        })+
    };
}

fio_engines! {
    fio_pvsync2 "pvsync2",
    fio_libaio "libaio --direct=1",
    fio_io_uring "io_uring",
    fio_sqpoll "io_uring --sqthread_poll=1 --registerfiles=1",
    fio_splice "splice",
    fio_mmap "mmap",
}

#[test]
fn cp_cat_and_rm_keep_a_job_alive() {
    let cases = [("cp", "big copy", "write"), ("cat", "big > copy", "write"), ("rm", "-r tree", "meta")];
    let jobs = cases.map(|(program, arguments, count)| {
        let job = Job::shared();
        job.dir.write("big", vec![1; 1 << 18]);
        let step = format!("mkdir -p tree/a; {program} {arguments}");
        job.start(&format!("until [ -e stop ]; do {step}; touch ready; sleep 0.2; done; {step}; exec sleep 1000"));
        job.dir.wait_for("ready");
        patient(&job, &["--count", count, "--target", program]);
        job
    });
    wait_timeouts(3.0);
    jobs.iter().for_each(|job| _ = job.lives_for(0.0).dir.write("stop", ""));
    jobs.iter().for_each(|job| _ = job.is_killed());
}

/// One `find` lasts for the whole time, so that only its listings count, and not what it reads to start.
#[test]
fn a_slow_find_keeps_a_job_alive() {
    let job = Job::shared();
    (0..timeout().as_secs() * 6).for_each(|index| _ = job.dir.write(&format!("tree/{index}/file"), ""));
    job.start("find tree -type d -exec sleep 0.5 ';' && touch finished; exec sleep 1000");
    patient(&job, &["--count", "read"]);
    job.is_killed();
    assert!(job.dir.has("finished"));
}

#[test]
fn python_printing_into_a_pipe_lives() {
    let script = "python3 -u -c \"import time; [(print(i), time.sleep(0.2)) for i in range(20 * $T)]\" | gzip > log";
    finishes_before_it_is_killed(&Job::shared(), script, "log");
}

#[test]
fn monitors_timers_and_heartbeats_hide_no_hang_unless_net_counts() {
    let [hung, talking] = [Job::shared(), Job::shared()];
    for (job, count) in [(&hung, "default"), (&talking, "default,net")] {
        job.start(&format!("exec python3 {}", source("tests/fixtures/busy_hang.py").display())).dir.wait_for("ready");
        job.watch(&["--count", count]);
    }
    hung.is_killed();
    talking.lives_for(2.0);
}

#[test]
fn open_mpi_lives_while_rank_0_prints_and_dies_in_a_mismatched_receive() {
    let job = Job::shared();
    job.dir.compile("mpicc", "deadlock_mpi.c", "solver", &[]);
    job.start("exec nice mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca plm_rsh_agent false -n 2 ./solver $((4 * T)) > log");
    wait_until("the ranks to start", || job.dir.read("log").contains("step 0"));
    patient(&job, &[]);
    job.is_killed();
    assert_has(&job.dir.read("log"), "deadlocking 2 ranks");
    assert_has(&job.node.cli(&["report", &job.name]).ok(), "2 solver spinning");
}

#[test]
fn a_deadlocked_jvm_dies_although_it_dirties_its_counters() {
    let job = Job::shared();
    std::fs::copy(source("tests/fixtures/Deadlock.java"), job.dir.join("Deadlock.java")).unwrap();
    job.start("exec unshare --mount sh -c 'mount --bind . /tmp; exec java -Xshare:auto -XX:TieredStopAtLevel=1 Deadlock.java > log'");
    wait_until("the deadlock", || job.dir.read("log").contains("deadlocking"));
    let counters = std::fs::read_dir(job.dir.join("hsperfdata_root")).unwrap().next().unwrap().unwrap().path();
    job.watch(&[]);
    // Each sync cleans the pages, as the kernel does every half minute, so that the JVM dirties them anew.
    wait_until("the kill", || {
        std::fs::File::open(&counters).unwrap().sync_all().unwrap();
        job.cgroup.processes().is_empty()
    });
    job.is_killed();
}
