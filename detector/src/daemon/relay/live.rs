//! The relay's answers about jobs that are running.

use std::collections::BTreeMap;

use detector_client::protocol::{Activity, JobStatus, Refusal, RefusalKind, Reply, Request, State};
use detector_client::text::{printable, quoted};
use detector_core::most_active;

use super::search::Search;
use super::{Relay, Replies};

const JOBS_LISTED: usize = 8;

/// One job as each of its nodes sees it, the deciding node first.
type Views = Vec<(String, JobStatus)>;

struct Survey {
    search: Search,
    jobs: BTreeMap<String, Views>,
    replies: Replies,
}

impl Relay {
    pub(super) async fn status(&self, uid: u32, name: Option<&str>) -> Result<Reply, Refusal> {
        let survey = self.survey(uid, name).await?;
        if survey.jobs.is_empty() && name.is_some() {
            return Err(survey.none(name));
        }
        Ok(Reply::Jobs { jobs: survey.jobs.values().map(merge).collect(), notes: survey.replies.gaps() })
    }

    pub(super) async fn stacks(&self, uid: u32, name: Option<&str>) -> Result<Reply, Refusal> {
        let survey = self.survey(uid, name).await?;
        let views = survey.the_one(name)?;
        let (node, status) = views[0].clone();
        let mut replies = self.ask_each(uid, &[node], &Request::Stacks { job: Some(status.job) }).await;
        match replies.answered.pop() {
            Some((_, Reply::Stacks { job, stacks, .. })) => {
                Ok(Reply::Stacks { job, idle_seconds: merge(views).idle_seconds, stacks })
            }
            _ => Err(replies.refused.pop().map_or_else(|| replies.nothing("the job has just ended"), |it| it.1)),
        }
    }

    /// Passes a request for one job to its nodes.
    pub(super) async fn change(&self, uid: u32, name: &str, request: &Request) -> Result<Reply, Refusal> {
        if let Request::Set { policy, .. } = request {
            policy.refuse_actions().map_err(|cause| RefusalKind::Denied.because(cause))?;
        }
        let survey = self.survey(uid, Some(name)).await?;
        let (views, mut gaps) = (survey.the_one(Some(name))?, survey.replies.gaps());
        if matches!(request, Request::Set { .. }) && !gaps.is_empty() {
            return Err(RefusalKind::Failed.because(format!("nothing was changed, because {}", gaps.join("; "))));
        }
        let mut request = request.clone();
        if let Request::Set { job, .. }
        | Request::Pause { job, .. }
        | Request::Resume { job, .. }
        | Request::Ping { job } = &mut request
        {
            *job = Some(views[0].1.job.clone());
        }
        let mut nodes: Vec<String> = views.iter().map(|(node, _)| node.clone()).collect();
        // The lead gives a change of the policy to the others.
        if matches!(request, Request::Set { .. }) {
            nodes.truncate(1);
        }
        let mut replies = self.ask_each(uid, &nodes, &request).await;
        if replies.answered.is_empty() {
            return Err(replies.refused.pop().map_or_else(|| replies.nothing("the job has just ended"), |it| it.1));
        }
        gaps.extend(replies.gaps());
        // A pause or a ping on the deciding node holds the whole job. With `scope=lead`, one on another node does not.
        let decides = |node: &String| views.iter().any(|(it, status)| it == node && status.decided_by.is_none());
        let holds_job = matches!(request, Request::Pause { .. } | Request::Ping { .. })
            && replies.answered.iter().any(|(node, _)| decides(node));
        if !gaps.is_empty() && !holds_job {
            let message = format!("only some of the job's nodes have the change, so try again: {}", gaps.join("; "));
            return Err(RefusalKind::Failed.because(message));
        }
        for (_, reply) in replies.answered {
            gaps.extend(if let Reply::Done { notes } = reply { notes } else { Vec::new() });
        }
        gaps.sort();
        gaps.dedup();
        Ok(Reply::Done { notes: gaps })
    }

    async fn survey(&self, uid: u32, name: Option<&str>) -> Result<Survey, Refusal> {
        let search = self.search(uid, name, None).await?;
        let mut replies = self.ask_each(uid, &search.nodes, &Request::Status { job: None }).await;
        let mut jobs = BTreeMap::<String, Views>::new();
        for (node, reply) in replies.answered.drain(..) {
            let Reply::Jobs { jobs: statuses, .. } = reply else { continue };
            for mut status in statuses {
                status.alias = status.alias.or_else(|| search.alias_of(&status.job));
                if search.covers(&status.job, status.alias.as_deref(), status.name.as_deref()) {
                    jobs.entry(status.job.clone()).or_default().push((node.clone(), status));
                }
            }
        }
        for views in jobs.values_mut() {
            views.sort_by_key(|(node, it)| (it.decided_by.is_some(), node.clone()));
        }
        Ok(Survey { search, jobs, replies })
    }
}

impl Survey {
    /// A job is preferred to its steps.
    fn the_one(&self, name: Option<&str>) -> Result<&Views, Refusal> {
        let is_meant = |it: &JobStatus| self.search.means(&it.job, it.alias.as_deref(), it.name.as_deref());
        let meant: Vec<&Views> = self.jobs.values().filter(|views| is_meant(&views[0].1)).collect();
        match if meant.is_empty() { self.jobs.values().collect() } else { meant }.as_slice() {
            [] => Err(self.none(name)),
            [one] => Ok(one),
            several => {
                let ids = several.iter().take(JOBS_LISTED).map(|views| &views[0].1);
                let ids: Vec<&str> = ids.map(|it| it.alias.as_deref().unwrap_or(&it.job)).collect();
                let (ids, more) = (printable(&ids.join(", ")), if several.len() > JOBS_LISTED { ", ..." } else { "" });
                Err(RefusalKind::Invalid.because(format!("that could be several jobs: name one of {ids}{more}")))
            }
        }
    }

    fn none(&self, name: Option<&str>) -> Refusal {
        let Some(name) = name else { return self.replies.nothing("you have no running job that is watched") };
        let (job, live) = (quoted(name), self.search.named().filter(|it| !it.has_ended).collect::<Vec<_>>());
        let afterwards = "`iostall history` shows how your jobs ended, and `iostall report` why one stalled";
        self.replies.nothing(&match (self.search.named().count(), &live[..]) {
            (0, _) => format!("you have no running job {job}: {afterwards}"),
            (_, []) => format!("job {job} has ended: {afterwards}"),
            (_, live) if live.iter().all(|it| it.nodes.is_empty()) => format!("job {job} has not started yet"),
            _ => format!("job {job} is not watched, or has only just started"),
        })
    }
}

/// A job is as silent as its least silent node.
fn merge(views: &Views) -> JobStatus {
    let all = || views.iter().map(|(_, status)| status);
    let least = |figure: fn(&JobStatus) -> f64| {
        let running = all().filter(|it| it.state != State::Pending).map(figure).reduce(f64::min);
        running.unwrap_or_else(|| figure(&views[0].1))
    };
    let holding = all().find(|it| matches!(it.state, State::Paused | State::Suspended | State::Blocked));
    let shown = holding.or_else(|| all().find(|it| it.state != State::Pending)).unwrap_or(&views[0].1);
    JobStatus {
        state: shown.state,
        mount: shown.mount.clone(),
        waits_for_memory: shown.waits_for_memory,
        activity: match all().any(|it| it.activity == Activity::Progressing) {
            true => Activity::Progressing,
            false => most_active(all().map(|it| it.activity)),
        },
        idle_seconds: least(|it| it.idle_seconds),
        longest_gap_seconds: least(|it| it.longest_gap_seconds),
        gap_error_seconds: all().map(|it| it.gap_error_seconds).fold(0.0, f64::max),
        suggested_timeout_seconds: least(|it| it.suggested_timeout_seconds),
        last_io: all().filter_map(|it| it.last_io.clone()).min_by(|a, b| a.seconds_ago.total_cmp(&b.seconds_ago)),
        report_only: all().find_map(|it| it.report_only.clone()),
        unknown: all().find_map(|it| it.unknown.clone()),
        decided_by: None,
        ..views[0].1.clone()
    }
}
