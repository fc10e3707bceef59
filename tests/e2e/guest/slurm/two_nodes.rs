//! One verdict from all of a job's nodes.

use iostall_tests::*;
use nix::sys::signal::Signal;

use super::cluster::{Cluster, Desk, THEN_HANG, job_cgroups, sbatch};
use crate::guest::shell;

/// A step on both nodes in which only `node` does something, while the other's task waits for it.
fn only_on(node: &str, work: &str) -> String {
    format!(
        "srun sh -c 'if [ $SLURMD_NODENAME = {node} ]; then {work}; touch done; else until [ -e done ]; do sleep 1; done; fi'"
    )
}

guest_tests! {
    fn a_deadlocked_mpi_job_names_its_rank_and_ends_on_both_nodes() {
        Cluster::alone(|_| {
            let desk = Desk::new();
            desk.0.compile("mpicc", "wrong_call.c", "solver", &["-g"]);
            let transport = "OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_pml=ob1 PMIX_MCA_gds=hash";
            let job = desk.sbatch("-N2 --ntasks-per-node=2 --iostall=on-busy=report", &format!("{transport} srun --mpi=pmix nice ./solver recv"));
            job.is_killed();
            let [odd, usual] = ["odd", "usual"].map(|word| line_marked("wrong_call.c", word));
            let (odd, usual) = (format!("rank 3 on n2 wrong_call.c:{odd} MPI_Recv"), format!("wrong_call.c:{usual} MPI_Allreduce"));
            for part in [&odd, "<- differs from the other 3", &usual, "n1 last I/O", "n2 last I/O"] {
                assert_has(&job.dir.read("out"), part);
            }
            wait_until("idle nodes", Cluster::is_idle);
            assert_eq!(job_cgroups() + &shell("find /sys/fs/cgroup -name 'iostall-*'"), "");
        });
    }

    fn a_requeued_job_keeps_the_node_of_the_rank_that_hung_if_none_is_spare() {
        Cluster::alone(|cluster| {
            let task = r#"if [ $SLURM_PROCID = 3 ]; then exec perl -e "select undef, undef, undef, 1000"; else exec sleep 1000; fi"#;
            let script = format!("[ -n \"$SLURM_RESTART_COUNT\" ] || srun sh -c '{task}'; echo again on $SLURM_JOB_NODELIST");
            let job = sbatch("-N2 --ntasks-per-node=2 --iostall=on-stall=requeue", &script);
            wait_until("the second run", || job.dir.read("out").contains("again on"));
            assert_has(&job.dir.read("out"), "rank 3 on n2");
            assert_has(&cluster.nodes[0].log(), "may run on n2 again, because its partition has no node to spare");
            assert_has(&job.dir.read("out"), "again on n[1-2]\n");
            job.completes();
        });
    }

    fn doctor_passes_the_hooks_the_plugin_and_the_peers() {
        Cluster::shared(|cluster| {
            let plugin = format!("for Slurm {}", Cluster::release());
            let doctor = cluster.nodes[0].cli(&["doctor", "--config", "iostall.toml"]).ok();
            for finding in ["ok    Slurm Prolog", "ok    Slurm tracking", &plugin, "2 of the 2 nodes"] {
                assert_has(&doctor, finding);
            }
        });
    }

    fn a_job_lives_while_either_node_writes() {
        Cluster::shared(|_| {
            let work = "(sleep $((L / 2)); cp out early) & beat 2; cp out late";
            for job in ["n1", "n2"].map(|node| sbatch("-N2 --iostall", &(only_on(node, work) + THEN_HANG))) {
                job.survives_until_it_hangs();
                assert_eq!(job.dir.read("early"), job.dir.read("late"), "the first node warned by itself");
            }
        });
    }

    fn a_silent_step_on_the_second_node_alone_does_not_end_the_job() {
        Cluster::shared(|_| {
            sbatch("-N2 --comment=iostall", &format!("srun -N1 -w n2 sleep 1000 & beat 3{THEN_HANG}")).survives_until_it_hangs();
        });
    }

    fn the_signal_reaches_the_tasks_on_both_nodes() {
        Cluster::shared(|_| {
            let task = "trap \"touch saved-$SLURM_PROCID; exit 1\" USR1; while :; do sleep 1; done";
            let job = sbatch("-N2 --export=NONE --iostall=signal=USR1,grace=1h", &format!("srun --export=ALL /bin/sh -c '{task}'"));
            job.is_killed();
            assert!(job.dir.has("saved-0") && job.dir.has("saved-1"), "{}", job.dir.read("out"));
        });
    }

    fn a_pause_or_a_longer_timeout_on_the_second_node_holds_for_the_job() {
        Cluster::shared(|_| {
            let ways = ["iostall pause 1h; sleep $((2 * L)); iostall resume", "iostall set -t 1h; sleep $((2 * L)); iostall set -t $L"];
            let [paused, lengthened] = ways.map(|work| sbatch("-N2 --iostall", &(only_on("n2", work) + THEN_HANG)));
            paused.survives_until_it_hangs();
            lengthened.survives_until_it_hangs();
        });
    }

    fn a_job_whose_steps_come_and_go_lives() {
        Cluster::shared(|_| {
            sbatch("-N2 --iostall=$((2 * L)),ignore=srun", &format!("for step in 1 2 3 4; do srun -N1 -w n2 sleep $((L / 2)); done{THEN_HANG}")).survives_until_it_hangs();
        });
    }

    fn a_step_on_both_nodes_is_killed_on_both() {
        Cluster::shared(|_| {
            let job = sbatch("-N2", "srun --iostall sh -c '[ $SLURM_PROCID = 0 ] || { beat 2; touch survived; }; sleep 1000'; echo hung $?");
            job.completes();
            assert!(job.dir.has("survived") && job.dir.read("out").contains("hung 137"), "{}", job.dir.read("out"));
        });
    }

    fn a_heterogeneous_job_with_a_silent_component_lives() {
        Cluster::shared(|_| {
            let job = sbatch("--iostall -w n1 : --iostall -w n2", "srun --het-group=1 beat 3");
            job.completes();
            assert_has(&job.dir.read("out"), "only part of the job");
            let twin = sbatch("--iostall=scope=lead -w n1 : -w n2", "sleep 1000");
            assert_has(&twin.end(), "FAILED");
            assert_has(&twin.dir.read("out"), "Killing it");
        });
    }

    fn silent_ranks_under_run_live() {
        Cluster::shared(|_| {
            let job = sbatch("-N2", "srun iostall run -t $L -- sh -c 'if [ $SLURM_PROCID = 1 ]; then beat 2; else sleep $((2 * L)); fi'");
            job.completes();
            assert_has(&job.dir.read("out"), "Only reported");
        });
    }

    fn a_job_lives_while_the_second_nodes_daemon_is_stopped_and_dies_when_it_returns() {
        Cluster::alone(|cluster| {
            let [first, second] = &cluster.nodes;
            let job = sbatch("-N2 --iostall", "srun sh -c 'touch ready; sleep 1000'");
            job.dir.wait_for("ready");
            second.signal(Signal::SIGSTOP);
            let unwatched = sbatch("-w n2 --iostall", "true");
            let verdict = first.wait_for_event(&job.id, "stalled");
            let state = job.show();
            unwatched.completes();
            second.signal(Signal::SIGCONT);
            assert_has(verdict["message"].as_str().unwrap(), "n2 lost");
            assert_has(&state, "JobState=RUNNING");
            assert_has(&unwatched.dir.read("out"), "this job is not being watched");
            job.is_killed();
        });
    }
}
