//! Who gets the signal that comes before SIGKILL.

use iostall_tests::*;

const TRAIN: &str = "import signal, sys, time
def save(*_):
    time.sleep(0.5)
    print('saved')
    sys.exit()
signal.signal(signal.SIGUSR1, save)
time.sleep(1000)";

#[test]
fn a_save_signal_spares_the_pipeline_of_the_process_that_handles_it() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("train.py", TRAIN);
    job.finish("iostall run -t $T --signal USR1 --grace 1h -- sh -c 'python3 train.py | tee log'").exits(124, "");
    assert_eq!(job.dir.read("log"), "saved\n");
}

#[test]
fn sigwait_handles_a_save_signal_and_what_outlasts_the_grace_dies() {
    let job = Job::shared().owned_by(ANN);
    job.finish("iostall run -t $T --signal USR1 --grace $T -- sh -c 'workload signals | tee log'").exits(124, "");
    assert_eq!(job.dir.read("log"), "ready\nSIGUSR1\n");
}

#[test]
fn a_save_signal_ends_the_sleep_that_delays_a_trap() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("script", "trap 'echo saved; exit' USR1; sleep 1000");
    job.finish("iostall run -t $T --signal USR1 --grace 1h -- sh -c 'sh script | tee log'").exits(124, "");
    assert_eq!(job.dir.read("log"), "saved\n");
}

#[test]
fn a_save_signal_spares_the_sleep_of_a_handler_that_is_no_shell() {
    let job = Job::shared().owned_by(ANN);
    let program = "import signal, subprocess, sys
child = subprocess.Popen(['sleep', '1000'])
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.pause()
try: child.wait(1)
except subprocess.TimeoutExpired: print('it sleeps on'); child.kill()";
    job.dir.write("job.py", program);
    job.finish("iostall run -t $T --signal USR1 --grace 1h -- python3 job.py > log").exits(124, "");
    assert_eq!(job.dir.read("log"), "it sleeps on\n");
}

/// The grace time is an hour, so only the first signal can have ended these.
#[test]
fn everyone_gets_a_signal_that_nobody_handles_or_that_means_end() {
    let job = Job::shared().owned_by(ANN);
    let runs = [("USR1", "tail -f /dev/null | cat"), ("TERM", "workload signals > log & tail -f /dev/null")]
        .map(|(signal, line)| job.spawn(&format!("iostall run -t $T --signal {signal} --grace 1h -- sh -c '{line}'")));
    for run in runs {
        run.finish().exits(124, "stalled");
    }
}

#[test]
fn a_shell_that_would_only_clean_up_and_die_is_spared() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("train.py", TRAIN);
    job.dir.write("script", "trap 'rm train.py' EXIT; python3 train.py | tee log; cp train.py kept");
    job.finish("iostall run -t $T --signal USR1 --grace 1h -- bash script").exits(124, "");
    assert!(job.dir.has("kept") && job.dir.read("log") == "saved\n");
}
