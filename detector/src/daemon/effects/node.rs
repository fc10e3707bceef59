//! The effects that concern the whole node: checks of its probes and mounts, and its log.

use detector_client::duration;
use detector_client::text::printable;
use detector_core::{Event, MonotonicTime, NodeChange, NodeCheck, Reading};
use tracing::{error, info, warn};

use crate::daemon::message::{Message, NodeResult, Proof};
use crate::daemon::metrics::ErrorKind;
use crate::daemon::resources::Resources;
use crate::evidence::mounts::Answers;
use crate::os;
use crate::probe::Backend;

impl Resources {
    pub fn check_node(&self, not_before: MonotonicTime) {
        let (checker, mailbox) = (self.mounts.clone(), self.mailbox.clone());
        let (disregarded, timeout) = (self.config.disregard_mounts.clone(), self.config.mount_timeout.0);
        let proof = self.probes.prove(self.config.backend == Backend::Auto && self.coverage.backend == Backend::Vfs);
        let brake_file = self.check_brake_file();
        tokio::spawn(async move {
            let report = move |result| mailbox.send(Message::Node(result));
            let report_late = report.clone();
            tokio::time::sleep(not_before.since(os::now())).await;
            let started = os::now();
            let mounts =
                checker.check(&disregarded, timeout, move || report_late(NodeResult::StuckMountAnswered)).await;
            let proof = proof.await;
            brake_file.await;
            report(NodeResult::Checked { started, mounts, proof });
        });
    }

    /// Sends what it finds to the engine. Does nothing if the site has no brake file.
    pub fn check_brake_file(&self) -> impl Future<Output = ()> + use<> {
        let (timeout, mailbox) = (self.config.mount_timeout.0, self.mailbox.clone());
        let check = self.config.brake_file.clone().map(|path| (path.clone(), self.brake.check_file(path, timeout)));
        async move {
            if let Some((path, holds)) = check {
                mailbox.send(Message::BrakeFile { path, holds: holds.await });
            }
        }
    }

    pub fn event_for(&mut self, result: NodeResult) -> Event {
        match result {
            NodeResult::ProbesSet { request, result } => {
                if result.known().is_none() {
                    self.counters.error(ErrorKind::Probes);
                }
                Event::ProbesSet { request, result }
            }
            NodeResult::Checked { started, mounts: Answers { mounts, volumes_down }, proof } => {
                let (proof, new_coverage) = match proof {
                    Proof::NotAttached => (None, None),
                    Proof::Passed => (Some(Reading::Known(())), None),
                    Proof::Failed(why) => (Some(Reading::Unknown(why)), None),
                    Proof::FellBack(coverage) => {
                        self.counters.error(ErrorKind::Probes);
                        self.coverage = coverage;
                        (Some(Reading::Known(())), Some(self.coverage.summary()))
                    }
                };
                Event::NodeChecked(NodeCheck { started, mounts, volumes_down, proof, new_coverage })
            }
            NodeResult::StuckMountAnswered => Event::StuckMountAnswered,
        }
    }

    pub fn log(&mut self, change: NodeChange) {
        match change {
            NodeChange::MountDown(point) => {
                let point = printable(&point.to_string_lossy());
                warn!("{point} does not answer, so nothing on this node is killed until it does");
            }
            NodeChange::MountUp(point) => info!("{} answers again", printable(&point.to_string_lossy())),
            NodeChange::VolumeDown(pod) => {
                warn!(
                    "a volume of the pod with the UID {} does not answer, so that pod is not killed",
                    printable(&pod)
                );
            }
            NodeChange::ProbesNotAttached(why) => error!("{why}. Nothing is killed until that works"),
            NodeChange::ProbesBlind(why) => {
                error!("the probes do not see known I/O, so nothing is killed until they do: {why}");
                self.counters.error(ErrorKind::Probes);
            }
            NodeChange::ProbesSee => info!("the probes see I/O again"),
            NodeChange::Lapsed(lapse) => {
                warn!("the daemon was held up for {}, so clocks restart", duration::format(lapse));
                self.counters.error(ErrorKind::Lapse);
            }
        }
    }
}
