//! What the real `scontrol` makes of messages, and what the `AdminComment` keeps.

use iostall_tests::*;

use super::cluster::{Cluster, sbatch};
use crate::guest::shell;

guest_tests! {
    fn a_files_name_reaches_the_output_as_text_and_is_not_in_the_admin_comment() {
        Cluster::shared(|_| {
            // To readline, the last byte of the pound sign is the key that ends a line.
            let script = r#"exec perl -e 'open F, ">patient\xc2\xa3\"\t\nexit"; syswrite F, 1; sleep 1000'"#;
            let job = sbatch("--iostall", script);
            job.is_killed();
            assert_has(&job.dir.read("out"), r#"on patient\u{a3}"\t\nexit. Killing it."#);
            let comment = shell(&format!("squeue -h -t all -j {} -O admin_comment:500", job.id));
            assert!(comment.contains("outcome=kill") && !comment.contains("patient"), "{comment}");
        });
    }

    fn json_in_the_admin_comment_stays_as_it_is() {
        Cluster::shared(|_| {
            let job = sbatch("--hold --iostall", "sleep 1000");
            shell(&format!(r#"scontrol update JobId={0} AdminComment='{{"gpus":1}}'; scontrol release {0}"#, job.id));
            job.is_killed();
            assert_eq!(shell(&format!("squeue -h -t all -j {} -O admin_comment:500", job.id)).trim(), r#"{"gpus":1}"#);
        });
    }

    fn a_restart_that_is_not_ours_does_not_count_against_max_requeues() {
        Cluster::shared(|_| {
            let script = "echo >> starts; [ -n \"$SLURM_RESTART_COUNT\" ] || beat 100; sleep 1000";
            let job = sbatch("--iostall=on-stall=requeue", script);
            job.dir.wait_for("beats");
            shell(&format!("scontrol requeue {}", job.id));
            wait_until("the second run", || job.dir.read("starts").len() == 2);
            wait_until("the third run", || job.dir.read("starts").len() == 3);
            job.is_killed();
            assert_eq!(job.dir.read("starts").len(), 3);
            assert_has(&job.dir.read("out"), "the limit of 1 requeues");
            assert_has(&job.show(), "outcome=requeue");
        });
    }
}
