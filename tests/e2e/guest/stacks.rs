//! Reading stacks where the kernel's settings are in the way.

use iostall_tests::*;

use super::shell;
use crate::stacks::{comes_to, stacks_of};

const SCRIPT: &str = "import time\nballast = b'x' * (40 << 20)\nopen('ready', 'w')\ntime.sleep(1000)";

guest_tests! {
    fn stacks_are_read_where_yama_keeps_a_user_from_debugging() {
        shell("echo 2 > /proc/sys/kernel/yama/ptrace_scope");
        let (python, native) = (Job::shared().owned_by(ANN), Job::shared().owned_by(ANN));
        python.dir.write("wait.py", SCRIPT);
        comes_to(&python, "exec python3 wait.py", &[4]);
        native.dir.compile("gcc", "event_loop.c", "server", &["-g"]);
        comes_to(&native, "exec ./server", &["inner", "outer"].map(|word| line_marked("event_loop.c", word)));
        shell("echo 0 > /proc/sys/kernel/yama/ptrace_scope");
    }

    fn a_job_near_its_memory_limit_is_not_pushed_over_it() {
        let job = Job::shared().owned_by(ANN);
        let limit = |size: &str| shell(&format!("cd {}; echo 1 > memory.oom.group; echo {size} > memory.max", job.cgroup.name()));
        shell("echo +memory > /sys/fs/cgroup/cgroup.subtree_control");
        limit("256M");
        job.dir.write("wait.py", SCRIPT);
        comes_to(&job, "exec python3 wait.py", &[4]);
        limit("60M");
        assert_has(&stacks_of(&job)["left_out"].to_string(), "too near its memory limit");
        job.assert_alive();
    }

    fn the_reader_takes_none_of_a_jobs_last_processes() {
        let job = Job::shared().owned_by(ANN);
        shell("echo +pids > /sys/fs/cgroup/cgroup.subtree_control");
        job.dir.write("wait.py", SCRIPT);
        comes_to(&job, "exec python3 wait.py", &[4]);
        shell(&format!("echo 4 > {}/pids.max", job.cgroup.name()));
        assert_has(&stacks_of(&job)["left_out"].to_string(), "too near its limit on processes");
    }
}
