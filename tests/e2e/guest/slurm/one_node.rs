//! These also run on cgroup v1.

use iostall_tests::*;

use super::cluster::{Cluster, Desk, THEN_HANG, limit, sbatch};
use crate::guest::shell;

guest_tests! {
    fn a_hung_job_ends_with_its_reason_whatever_its_comment_holds() {
        Cluster::shared(|cluster| {
            let job = sbatch("-w n1 --comment='$(touch /owned) `touch /owned` \"; iostall:warn-at=30% |&'", "echo $PYTHONUNBUFFERED; srun sleep 1000; touch went-on");
            shell(&format!("scontrol update JobId={} AdminComment=earlier", job.id));
            job.is_killed();
            let output = job.dir.read("out");
            assert!(output.starts_with("1\n") && output.matches("iostall: warning").count() == 1, "{output}");
            assert_has(&job.show(), "AdminComment=earlier; iostall: no I/O for");
            assert!(!job.dir.has("went-on") && !std::path::Path::new("/owned").exists());
            assert_eq!(cluster.nodes[0].wait_for_event(&job.id, "ended")["reason"], "epilog");
            wait_until("its cgroups to go", || job.cgroups().is_empty());
        });
    }

    fn a_job_that_did_not_ask_is_left_alone_and_one_that_asked_badly_is_told() {
        Cluster::shared(|_| {
            let jobs = ["", "--comment=iostall:timeout=soon", "--comment=iostall:action=/bin/sh"].map(|flags| sbatch(flags, "sleep $((2 * L))"));
            jobs.iter().for_each(|job| job.completes());
            assert_eq!(jobs[0].dir.read("out"), "");
            assert_has(&jobs[1].dir.read("out"), "'soon' is not a duration");
            assert_has(&jobs[2].dir.read("out"), "the job is not watched");
        });
    }

    fn the_plugin_has_help_and_refuses_mistakes_at_submission() {
        Cluster::shared(|_| {
            let run = |script| Desk::new().spawn(script).finish();
            assert_has(&run("sbatch --iostall=help").ok(), "launch-timeout=DURATION");
            assert_has(&run("srun --io-watchdog=help").ok(), "persist");
            for (script, cause) in [
                ("sbatch --iostall=timeout=10:30 --wrap true", "could be minutes and seconds"),
                ("salloc --iostall=timout=1h true", "is not a policy key"),
                ("sbatch '--iostall=progress=step(' --wrap true", "unclosed group"),
                ("srun --io-watchdog=speed=3 true", "is not an argument"),
                ("srun --io-watchdog=action=none true", "is not a known action"),
            ] {
                let refused = run(script);
                assert!(!refused.status.success());
                assert_has(&refused.stderr, cause);
            }
        });
    }

    fn the_plugin_passes_on_a_pattern_with_commas_and_spaces() {
        Cluster::shared(|cluster| {
            let flags = r#"-w n1 --iostall="timeout=1h,fatal='rank [0-9]{1,3} is lost'""#;
            let job = sbatch(flags, "echo rank 1234 is lost; sleep $L; touch went-on; echo rank 12 is lost; sleep 1000");
            assert_eq!(cluster.nodes[0].wait_for_event(&job.id, "killed")["reason"], "fatal-output");
            assert!(job.dir.has("went-on"));
        });
    }

    fn a_suspended_job_lives() {
        Cluster::shared(|cluster| {
            let job = sbatch("-w n1 --iostall", &format!("touch ready; until [ -e resumed ]; do sleep 1; done{THEN_HANG}"));
            job.dir.wait_for("ready");
            assert_eq!(job.cgroups().len(), 1, "{}", job.show());
            shell(&format!("scontrol suspend {}", job.id));
            cluster.nodes[0].wait_for_state(&job.id, "suspended");
            std::thread::sleep(limit().mul_f64(1.5));
            shell(&format!("scontrol resume {}", job.id));
            job.dir.write("resumed", "");
            job.survives_until_it_hangs();
        });
    }

    fn only_the_hung_task_of_an_array_dies() {
        // The last task has the array's own job ID.
        Cluster::shared(|_| {
            let job = sbatch("--iostall --array=0-1", "if [ $SLURM_ARRAY_TASK_ID = 0 ]; then beat 3; else sleep 1000; fi");
            let mut states: Vec<String> = job.end().split(' ').map(String::from).collect();
            states.sort();
            assert_eq!((states.join(" ").as_str(), job.show().matches("AdminComment").count()), ("COMPLETED FAILED", 1));
        });
    }

    fn a_job_is_requeued_up_to_the_limit_and_killed_where_it_cannot_be() {
        Cluster::shared(|_| {
            let [requeued, refusing] = ["", "--no-requeue"].map(|flags| sbatch(&format!("--iostall=on-stall=requeue {flags}"), "echo >> starts; sleep 1000"));
            if Cluster::release() == "22.05" {
                // This release can skip the Prolog of a job that comes back before slurmd has forgotten its last run.
                let state = || shell(&format!("sleep 2; squeue -h -j {} -o '%T %r'", requeued.id));
                wait_until("the requeue", || state().trim() == "PENDING BeginTime");
                shell(&format!("scontrol update JobId={} StartTime=now+40", requeued.id));
            }
            wait_until("the second run", || requeued.dir.read("starts").len() == 2);
            assert_eq!((requeued.end().as_str(), refusing.end().as_str()), ("FAILED", "FAILED"));
            assert_eq!((requeued.dir.read("starts").len(), refusing.dir.read("starts").len()), (2, 1));
            assert_has(&requeued.dir.read("out"), "the limit of 1 requeues");
            assert_has(&refusing.dir.read("out"), "Slurm does not requeue it");
        });
    }

    fn a_job_that_exits_in_its_grace_time_is_still_requeued() {
        Cluster::shared(|_| {
            let script = "[ -e checkpoint ] && exec touch again; trap 'touch checkpoint; exit 1' USR1; while :; do sleep 1; done";
            let job = sbatch("--iostall=on-stall=requeue,signal=USR1,grace=1h,on-busy=kill", script);
            job.dir.wait_for("again");
            job.completes();
        });
    }

    fn one_sruns_option_kills_only_that_step() {
        Cluster::shared(|_| {
            let job = sbatch("-N1 -n2", "srun -n1 --exact sleep $((3 * L)) & srun -n1 --exact --iostall sleep 1000; echo hung $?; wait $!; echo other $?");
            job.completes();
            for part in ["Killing it", "hung 137", "other 0"] {
                assert_has(&job.dir.read("out"), part);
            }
        });
    }

    fn a_steps_longer_timeout_holds_for_its_job() {
        Cluster::shared(|_| {
            sbatch("--iostall", &format!("srun --iostall=1h sleep $((2 * L)){THEN_HANG}")).survives_until_it_hangs();
        });
    }

    fn a_job_does_not_inherit_the_option_of_the_job_that_submits_it() {
        Cluster::shared(|_| {
            let parent = sbatch("--iostall", "sbatch -o child --wrap 'sleep $((2 * L)); touch survived'; sleep 1000");
            parent.is_killed();
            wait_until("the child", || parent.dir.has("survived") || !parent.dir.read("child").is_empty());
            assert_eq!(parent.dir.read("child"), "");
        });
    }

    fn the_option_survives_export_none() {
        Cluster::shared(|_| {
            let job = sbatch("--export=NONE --iostall", "echo unbuffered $PYTHONUNBUFFERED; sleep 1000");
            job.is_killed();
            assert_has(&job.dir.read("out"), "unbuffered 1");
        });
    }

    fn an_interactive_job_is_exempt_unless_it_asks() {
        Cluster::shared(|_| {
            let desk = Desk::new();
            let (exempt, asking) = (desk.spawn("srun -p watched sleep $((2 * L))"), desk.spawn("srun --iostall sleep 1000"));
            let allocating = desk.spawn("salloc --iostall srun sleep 1000");
            sbatch("-p watched", "sleep 1000").is_killed();
            exempt.finish().ok();
            assert_has(&asking.finish().stderr, "Killing it");
            assert_has(&allocating.finish().stderr, "Killing it");
        });
    }

    fn a_step_gets_the_signal_and_its_grace() {
        Cluster::shared(|_| {
            let step = "trap \"echo saved > checkpoint\" USR1; while :; do sleep 1; done";
            let job = sbatch("--iostall=signal=USR1,grace=10,on-busy=kill", &format!("srun sh -c '{step}'"));
            job.is_killed();
            assert_eq!(job.dir.read("checkpoint"), "saved\n");
        });
    }

    fn suspend_and_scancel_reach_a_command_under_run() {
        Cluster::shared(|cluster| {
            let job = sbatch("-w n1", "exec iostall run -t 1h -- sh -c 'trap \"echo > terminated\" TERM; echo $$ > pid; while :; do echo >> beats; sleep 0.5; done'");
            let pid = job.dir.pid_in("pid");
            shell(&format!("scontrol suspend {}", job.id));
            wait_until("the suspension", || cluster.nodes[0].cli(&["status"]).ok().lines().any(|it| it.starts_with("run-") && it.contains("suspended")));
            let beats = job.dir.read("beats").len();
            wait_timeouts(0.5);
            assert_eq!(job.dir.read("beats").len(), beats);
            shell(&format!("scontrol resume {}", job.id));
            wait_until("more beats", || job.dir.read("beats").len() > beats);
            shell(&format!("scancel {}", job.id));
            assert_eq!(job.end(), "CANCELLED");
            assert!(job.dir.has("terminated"));
            wait_until("the command to die", || !is_alive(pid));
        });
    }

    fn the_library_works_in_a_watched_job() {
        Cluster::shared(|_| {
            let desk = Desk::new();
            crate::library::build_user(&desk.0);
            let job = desk.sbatch("--iostall=1h", "./user set 1 get set 7200 get");
            job.completes();
            assert_eq!(job.dir.read("out"), "set 0\nget 0 3600\nset 0\nget 0 7200\n");
        });
    }

    fn io_watchdog_runs_the_users_actions_for_the_chosen_rank() {
        Cluster::shared(|_| {
            let desk = Desk::new();
            desk.0.script("end", "echo $(id -u) $SLURM_PROCID $IO_WATCHDOG_TIMEOUT $IO_WATCHDOG_TARGET >> fired; [ $(wc -l < fired) = 1 ] || kill $IO_WATCHDOG_PID");
            desk.0.write("rc", "search .\nrank = 1");
            let task = "sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 1000'";
            let ran = desk.spawn(&format!("srun -N1 -n2 --io-watchdog=timeout=3,conf=rc,action=end,target=sl*,persist,exact,debug=1 {task}")).finish();
            assert_eq!(desk.0.read("fired"), format!("{ANN} 1 3.000 sleep\n").repeat(2), "{ran:?}");
        });
    }
}
