//! Watches the containers of this node's pods as they start, and unwatches them as they end.

use std::collections::BTreeMap;
use std::sync::Arc;

use detector_client::policy::{Outcome, Policy, Settings};
use detector_client::protocol::{Refusal, RefusalKind, State};
use detector_client::text::printable;
use detector_core::EndCause;
use k8s_openapi::api::core::v1::Pod;
use tracing::{error, warn};

use super::api::Api;
use super::cgroups;
use super::config::Config;
use super::container::Container;
use super::controls::Controls;
use super::events::{self, EventRecorder, Reason};
use super::member::{Member, MemberSpec};
use super::pods::Pods;
use super::request::Request;
use crate::cgroup::Cgroup;
use crate::scheduler::{Adjustments, Host, HostCall, NewJob};

#[derive(Default)]
pub struct Discovery {
    /// `None` until they are followed.
    pods: Option<Pods>,
    /// The request that has been dealt with, by the ID of each running container. That keeps one that root has
    /// unwatched so, and gives a mistake only one Event.
    handled: BTreeMap<String, Request>,
    controls: Controls,
}

/// A running container that is to be watched.
struct Wanted {
    pod: Arc<Pod>,
    container: Container,
    request: Request,
    is_imposed: bool,
    adjustments: Adjustments,
}

impl Discovery {
    pub fn reconsider(&mut self) {
        self.handled.clear();
    }

    /// `None` if this node's pods are not known.
    pub fn is_running(&self, container: &Container) -> Option<bool> {
        Some(self.pods.as_ref()?.all()?.iter().any(|pod| container.runs_in(pod)))
    }

    pub fn sync(&mut self, api: &Arc<Api>, host: &mut dyn Host) {
        let wanted = match api.config() {
            Some(config) => self.wanted(api, &config, host),
            None => Some(BTreeMap::new()),
        };
        let Some(mut wanted) = wanted else { return };
        let watched = host.jobs("").filter_map(|job| Some((job.scheduled_as::<Member>()?.spec().clone(), job.state)));
        for (spec, state) in watched.collect::<Vec<_>>() {
            let name = spec.container.job_name();
            match wanted.get_mut(&name).filter(|it| it.container.id == spec.container.id) {
                Some(it) if it.request == spec.request && it.is_imposed == spec.is_imposed => {}
                // The rest of its gang has yet to be ended.
                _ if state == State::Killing => {}
                Some(it) => {
                    let [old, new] = [&spec.request, &it.request].map(|request| request.settings().unwrap_or_default());
                    it.adjustments = host.adjustments(&name);
                    it.adjustments.changes.forget(&new.differing_from(&old));
                    self.handled.remove(&spec.container.id);
                    host.unwatch(&name, EndCause::Moved, "its annotations or the site's rules have changed");
                }
                None if self.is_running(&spec.container) == Some(true) || api.config().is_none() => {
                    host.unwatch(&name, EndCause::Exempt, "neither its pod nor the site asks for that any longer");
                }
                None => host.unwatch(&name, EndCause::Exited, "its container has ended"),
            }
        }

        let mut before = std::mem::take(&mut self.handled);
        let recorder = EventRecorder { api: api.clone(), remote: host.remote() };
        for (name, wanted) in &wanted {
            let id = wanted.container.id.clone();
            match host.job(name).map(|job| job.scheduled_as::<Member>().is_some()) {
                Some(true) => self.handled.extend(before.remove_entry(&id)),
                _ if before.get(&id) == Some(&wanted.request) => self.handled.extend(before.remove_entry(&id)),
                _ => {
                    self.handled.insert(id, wanted.request.clone());
                    admit(wanted, &recorder, host);
                }
            }
        }
        Member::introduce(host.jobs("").filter_map(|job| job.scheduled_as()));
        wanted.retain(|name, it| {
            let member = host.job(name).and_then(|job| job.scheduled_as::<Member>());
            member.is_some_and(|member| member.container().id == it.container.id)
        });
        self.controls.update(wanted.values().map(|it| (&*it.pod, &it.container)), &recorder, host);
    }

    /// By the name of its job. `None` until the pods have been listed.
    fn wanted(&mut self, api: &Arc<Api>, config: &Config, host: &dyn Host) -> Option<BTreeMap<String, Wanted>> {
        let pods = self.pods.get_or_insert_with(|| {
            let pods = Pods::default();
            tokio::spawn(pods.clone().follow(api.clone(), host.remote()));
            pods
        });
        let (allow_opt_out, mut wanted) = (host.site().limits.allow_opt_out, BTreeMap::new());
        for pod in pods.all()? {
            let request = Request::of(&pod);
            let is_imposed = request.is_imposed(&pod, config, allow_opt_out);
            for container in
                Container::running_in(&pod).into_iter().filter(|_| request.is_watched(&pod, config, allow_opt_out))
            {
                let (pod, request) = (pod.clone(), request.clone());
                let adjustments = Adjustments::default();
                wanted.insert(container.job_name(), Wanted { pod, container, request, is_imposed, adjustments });
            }
        }
        Some(wanted)
    }
}

/// Watches a container as its pod asks, or else as the site does, and tells the owner what they may not expect.
fn admit(wanted: &Wanted, recorder: &EventRecorder, host: &mut dyn Host) {
    let Wanted { pod, container, request, is_imposed, .. } = wanted;
    let (name, is_forced) = (container.job_name(), *is_imposed && !host.site().limits.allow_opt_out);
    let tell = |reason, text: &str| recorder.tell_once_for_pod(pod, container, reason, text);
    if container.has_restarted_in(pod) && events::is_marked(pod) {
        let (recorder, pod) = (recorder.clone(), container.pod.clone());
        tokio::spawn(async move { recorder.unmark(&pod, "Restarted", "its container has been restarted").await });
    }

    let settings = match request {
        Request::Off => Err("this site does not let pods opt out".to_owned()),
        _ => request.settings(),
    };
    let as_asked = settings.and_then(|settings| {
        let origin = if *request == Request::Nothing { Origin::Imposed } else { Origin::Asked };
        watch(wanted, origin, settings, &recorder.api, host).map_err(|refusal| refusal.to_string())
    });
    match as_asked {
        Ok(notes) if notes.is_empty() || *request == Request::Nothing => {}
        Ok(notes) => tell(Reason::Note, &notes.join("; ")),
        Err(mistake) => {
            // Its owner may have meant to give it more time, so only a site that allows no way out kills it.
            let origin = if is_forced { Origin::Imposed } else { Origin::Mistaken };
            let consequence = match watch(wanted, origin, Settings::default(), &recorder.api, host) {
                Ok(_) if is_forced => "The site's policy applies instead",
                Ok(_) => "A stall will only be reported",
                Err(refusal) => {
                    error!("job {} is not watched: {refusal}", printable(&name));
                    recorder.remote.tell(HostCall::CountError);
                    "The pod is not watched"
                }
            };
            warn!("{}", printable(&format!("job {name}: {mistake}")));
            tell(Reason::Mistake, &format!("{consequence}: {mistake}"));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Asked,
    Imposed,
    Mistaken,
}

/// `settings` are the owner's, so the site's limits apply. Returns notes for the owner.
fn watch(
    wanted: &Wanted,
    origin: Origin,
    settings: Settings,
    api: &Arc<Api>,
    host: &mut dyn Host,
) -> Result<Vec<String>, Refusal> {
    let Wanted { pod, container, request, is_imposed, adjustments } = wanted;
    let config = api.config().unwrap_or_default();
    let name = container.job_name();
    if host.job(&name).is_some() {
        return Err(RefusalKind::Invalid.because("another job on this node has its name"));
    }
    let limit = host.site().limits.max_user_jobs as usize;
    if host.jobs(&format!("{}/", container.pod.namespace)).count() >= limit {
        let message = format!("its namespace has {limit} watched containers on this node, which is the limit");
        return Err(RefusalKind::Limit.because(message));
    }
    let candidates = cgroups::candidates(container, config.cgroup_root(), host.site().hierarchies);
    let is_shared = pod.spec.iter().any(|spec| [spec.host_pid, spec.share_process_namespace].contains(&Some(true)));
    let main = candidates.iter().find_map(|path| cgroups::main_process(&Cgroup::open(path).ok()?, !is_shared));
    let spec = MemberSpec {
        container: container.clone(),
        request: request.clone(),
        asked: origin == Origin::Asked,
        is_mistaken: origin == Origin::Mistaken,
        is_imposed: *is_imposed,
        pid_namespace: main.as_ref().and_then(|main| main.namespace),
        marked: Vec::new(),
    };
    let (mut remarks, scheduled) = (settings.remarks(), Box::new(Member::new(spec, api.clone(), host)));
    let policy = Policy::default().with(&settings);
    if policy.signal.is_some() {
        remarks.push("the program must not exit with 0 on the signal, or its hung Job counts as complete".into());
    }
    if policy.on_stall == Outcome::Requeue {
        remarks.push("requeue kills a pod: its Job's podFailurePolicy says whether it runs again".into());
    }
    let job =
        NewJob { is_starting: true, adjustments: adjustments.clone(), ..NewJob::new(name, 0, settings, scheduled) };
    if origin == Origin::Asked {
        host.site().check_request(&config.policy_for(&container.pod.namespace, false, host.site().policy()), &job)?;
    }
    host.watch(job, if origin == Origin::Imposed { "kubernetes-site" } else { "kubernetes-asked" })?;
    Ok(remarks)
}
