//! Which run and which node a verdict is for, by what the real controller says.

use iostall_tests::*;

use super::cluster::{Cluster, THEN_HANG, limit, sbatch};
use crate::guest::shell;

guest_tests! {
    fn full_a_node_that_was_set_down_leaves_the_jobs_next_run_alone() {
        Cluster::alone(|cluster| {
            let script = "echo $SLURMD_NODENAME >> starts; [ $SLURMD_NODENAME = n2 ] || exec sleep 1000; beat 2";
            let job = sbatch("--iostall=$((2 * L)),on-stall=requeue,warn-at=none", script);
            job.dir.wait_for("starts");
            // A node that answers would be told to end the job, and would run its epilog.
            shell("kill -STOP $(cat /run/slurm/n1.pid); scontrol update NodeName=n1 State=DOWN Reason=test");
            let ending = cluster.nodes[0].wait_for_event(&job.id, "ended");
            wait_until("the second run", || job.dir.has("beats"));
            shell("kill -CONT $(cat /run/slurm/n1.pid); scontrol update NodeName=n1 State=RESUME");
            job.completes();
            wait_until("idle nodes", Cluster::is_idle);
            assert_eq!(job.dir.read("starts"), "n1\nn2\n");
            assert_eq!(ending["reason"], "stale");
            assert_eq!(cluster.nodes[0].events(&job.id, "stalled"), Vec::<serde_json::Value>::new());
        });
    }

    fn a_slow_prolog_on_the_second_node_excuses_the_job() {
        Cluster::shared(|_| {
            let wait = (limit() * 7 / 4).as_secs();
            let prolog = format!("case $SLURM_JOB_COMMENT in slow*) sleep {wait};; esac");
            std::fs::write("/run/slurm/prolog-n2", prolog).unwrap();
            let job = sbatch("-N2 --comment='slow iostall:warn-at=none'", &format!("srun true{THEN_HANG}"));
            job.survives_until_it_hangs();
            assert!(!job.dir.read("out").contains("Only reported"), "{}", job.dir.read("out"));
        });
    }

    fn the_batch_host_leads_though_it_is_not_the_first_node() {
        Cluster::shared(|cluster| {
            shell("scontrol update NodeName=n1 AvailableFeatures=one ActiveFeatures=one
                   scontrol update NodeName=n2 AvailableFeatures=two ActiveFeatures=two");
            let script = format!("srun -N1 -w n1 sleep 1000 & beat 2{THEN_HANG}");
            let flags = |option| format!("-N2 --constraint='one|two' --batch=two --iostall={option}");
            for job in ["scope=lead", "scope=job"].map(|option| sbatch(&flags(option), &script)) {
                // Slurm sends notices to a job's first node, so they do not reach this one's output.
                assert!(job.end() == "FAILED" && job.dir.has("survived"));
                ["BatchHost=n2", "Killing it"].iter().for_each(|part| assert_has(&job.show(), part));
                assert_eq!(cluster.nodes[0].events(&job.id, "stalled"), Vec::<serde_json::Value>::new());
            }
        });
    }

    fn a_job_that_answers_its_notice_lives_and_its_record_is_corrected() {
        Cluster::shared(|_| {
            // Under emulation, the polling loop counts as work.
            let script = "until [ -s out ]; do sleep 0.3; done; until [ -e seen ]; do echo >> beats; sleep 1; done";
            let job = sbatch("--iostall=warn-at=none,on-busy=kill", &format!("{script}{THEN_HANG}"));
            wait_until("the withdrawal", || job.dir.read("out").contains("not killed after all"));
            wait_until("the correction", || job.show().contains("The kill was withdrawn"));
            assert!(!job.show().contains("Killing it"));
            job.dir.write("seen", "");
            job.survives_until_it_hangs();
        });
    }

    fn an_arrays_task_is_found_by_its_name() {
        Cluster::shared(|cluster| {
            let job = sbatch("-w n1 --iostall --array=0-1", "touch ready-$SLURM_ARRAY_TASK_ID; sleep 1000");
            job.dir.wait_for("ready-0");
            let ask = |command| cluster.nodes[0].cli_as(ANN, &[command, &format!("{}_0", job.id)]).ok();
            assert_has(&ask("status"), "SILENCE");
            assert_eq!(job.end(), "FAILED FAILED");
            assert_has(&ask("report"), "Killing it");
        });
    }

    fn a_heterogeneous_step_is_judged_and_killed_as_a_whole() {
        Cluster::shared(|_| {
            let step = "srun --iostall -N1 -n1 sleep 1000 : -N1 -n1 sh -c 'beat 2; touch survived; sleep 1000'";
            let job = sbatch("-N2", &format!("{step}; echo hung $?"));
            job.completes();
            assert!(job.dir.has("survived"), "{}", job.dir.read("out"));
            ["Killing it", "hung 137"].iter().for_each(|part| assert_has(&job.dir.read("out"), part));
        });
    }
}
