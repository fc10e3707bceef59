//! The released SPANK plugin against the present daemon.

use iostall_tests::*;

use super::cluster::{Cluster, THEN_HANG, sbatch};
use crate::guest::shell;

/// Slurm's commands and slurmstepd load the plugin each time that they start, so changing the link is enough.
struct ReleasedPlugin;

impl ReleasedPlugin {
    fn install() -> Self {
        Self::link(Version::Released);
        Self
    }

    fn link(version: Version) {
        shell(&format!("ln -sf {} /opt/bin/io-watchdog.so", version.file("libiostall_spank.so").display()));
    }
}

impl Drop for ReleasedPlugin {
    fn drop(&mut self) {
        Self::link(Version::Present);
    }
}

guest_tests! {
    fn the_plugin_gets_a_job_and_a_step_watched() {
        Cluster::alone(|_| {
            let _plugin = ReleasedPlugin::install();
            let job = sbatch("--iostall", &format!("echo unbuffered $PYTHONUNBUFFERED; beat 2{THEN_HANG}"));
            let with_step = sbatch("-N1", "srun -n1 --iostall sh -c 'beat 2; touch survived; sleep 1000'; echo step $?");
            job.dir.wait_for("beats");
            let loaded = shell("for pid in $(pgrep -x slurmstepd); do cat /proc/$pid/maps || true; done");
            assert_has(&loaded, "released-libiostall_spank.so");

            job.survives_until_it_hangs();
            assert_has(&job.dir.read("out"), "unbuffered 1");
            with_step.completes();
            assert!(with_step.dir.has("survived"));
            assert_has(&with_step.dir.read("out"), "step 137");
        });
    }
}
