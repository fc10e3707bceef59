//! Prometheus text. It is written directly: the official client speaks only OpenMetrics, which `promtool` refuses.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::time::Duration;

use detector_client::protocol::{Activity, JobRecord, JobStatus, NodeStatus, Reason, State};
use detector_client::text::printable;
use detector_core::Unknown;

use super::privacy::SiteMounts;

/// The label of a mount that only the job's owner is told the path of.
const USERS_MOUNT: &str = "(the job's own)";

/// Who gets a page.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    /// Root, or the owner of all of its jobs.
    Owner,
    Anyone,
    /// Gets only totals.
    Tenant,
}

#[derive(Clone, Copy, Debug)]
pub enum ErrorKind {
    State,
    Config,
    Probes,
    Cgroup,
    Action,
    Scheduler,
    Peer,
    Request,
    Lapse,
}

const ERROR_NAMES: [&str; 9] =
    ["state", "config", "hooks", "cgroup", "action", "scheduler", "peer", "request", "lapse"];

#[derive(Clone, Default)]
pub struct Counters {
    pub verdicts: [u64; Reason::ALL.len()],
    pub kills: [u64; Reason::ALL.len()],
    pub errors: [u64; ERROR_NAMES.len()],
    pub unknowns: [u64; Unknown::ALL.len()],
    pub repeat_notices: u64,
    pub idle_notices: u64,
    pub scheduler_calls: u64,
    pub scheduler_calls_skipped: u64,
    pub scans: u64,
    pub scan_time: Duration,
    pub attached_time: Duration,
    /// Jobs without a partition are under the empty name.
    pub partitions: BTreeMap<String, Usage>,
}

/// Of the ended jobs that this node has led, over all of their nodes.
#[derive(Clone, Default)]
pub struct Usage {
    jobs: [u64; JOB_KINDS.len()],
    node_seconds: [f64; TIME_KINDS.len()],
}

const JOB_KINDS: [&str; 4] = ["ended", "stalled", "recovered", "killed"];
const TIME_KINDS: [&str; 3] = ["watched", "wasted", "saved"];

impl Usage {
    fn plus(self, other: &Self) -> Self {
        Self {
            jobs: std::array::from_fn(|kind| self.jobs[kind] + other.jobs[kind]),
            node_seconds: std::array::from_fn(|kind| self.node_seconds[kind] + other.node_seconds[kind]),
        }
    }

    pub fn add(&mut self, record: &JobRecord) {
        let kinds = [true, record.has_stalled(), record.recovered, record.was_killed()];
        for (count, is_one) in self.jobs.iter_mut().zip(kinds) {
            *count += u64::from(is_one);
        }
        let wasted = record.final_silence_seconds.filter(|_| record.ended_hung());
        for (total, time) in self.node_seconds.iter_mut().zip([record.run_seconds, wasted, record.time_left_seconds]) {
            *total += time.unwrap_or(0.0) * f64::from(record.node_count);
        }
    }
}

impl Counters {
    pub fn partition(&mut self, name: Option<String>) -> &mut Usage {
        self.partitions.entry(name.unwrap_or_default()).or_default()
    }

    pub fn error(&mut self, kind: ErrorKind) {
        self.errors[kind as usize] += 1;
    }
}

pub struct Snapshot {
    pub node: NodeStatus,
    pub jobs: Vec<JobStatus>,
    pub counters: Counters,
    /// Whether each network mount answered, the last time that they were tried.
    pub mounts: Vec<(String, bool)>,
    pub unreadable_jobs: usize,
    pub lost_nodes: usize,
}

struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = write!(self.text, "# HELP iostall_{name} {help}\n# TYPE iostall_{name} {kind}\n");
        self.family = name;
        self
    }

    fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        let labels: Vec<String> = labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let _ = writeln!(self.text, "iostall_{}{labels} {value}", self.family);
    }

    fn by<'a, V: Display>(&mut self, label: &str, samples: impl IntoIterator<Item = (&'a str, V)>) {
        for (name, value) in samples {
            self.sample(&[(label, name)], value);
        }
    }
}

/// Backslashes are doubled first, so that two different names never become one series.
fn escape(value: &str) -> String {
    let distinct = if value.contains(detector_client::text::is_unprintable) || value.contains('\\') {
        printable(&value.replace('\\', "\\\\"))
    } else {
        value.to_owned()
    };
    distinct.replace('\\', "\\\\").replace('"', "\\\"")
}

impl Snapshot {
    pub fn render(&self, reader: Reader) -> String {
        let mut page = Page { text: String::new(), family: "" };
        self.render_node(&mut page);
        self.render_mounts(&mut page, reader);
        self.render_job_counts(&mut page);
        if reader == Reader::Tenant {
            let total = self.counters.partitions.values().fold(Usage::default(), Usage::plus);
            Self::render_partitions(&[(String::new(), total)].into(), &mut page);
        } else {
            Self::render_partitions(&self.counters.partitions, &mut page);
            self.render_jobs(&mut page);
            self.render_blocked_jobs(&mut page, reader);
        }
        page.text
    }

    fn render_partitions(partitions: &BTreeMap<String, Usage>, page: &mut Page) {
        page.family("partition_jobs_total", "Ended jobs that this node has led, and what became of them.");
        for (partition, usage) in partitions {
            for (kind, count) in JOB_KINDS.into_iter().zip(usage.jobs) {
                page.sample(&[("partition", partition), ("kind", kind)], count);
            }
        }
        page.family("node_seconds_total", "Their time on all nodes: watched, wasted in a hang, and left at a kill.");
        for (partition, usage) in partitions {
            for (kind, seconds) in TIME_KINDS.into_iter().zip(usage.node_seconds) {
                page.sample(&[("partition", partition), ("kind", kind)], seconds);
            }
        }
    }

    fn render_node(&self, page: &mut Page) {
        let Self { node, counters, .. } = self;
        page.family("info", "The daemon's version and back end.")
            .sample(&[("version", &node.version), ("backend", &node.backend)], 1);
        let flags = [
            ("armed", "0 while the operator has disarmed the daemon.", node.armed),
            ("dry_run", "1 if the daemon gives verdicts but kills nothing.", node.dry_run),
            (
                "hooks_attached",
                "1 while all hooks are attached; 0 during a rest, and soon after the last job.",
                node.hooks_attached,
            ),
            (
                "blind",
                "1 if an I/O route is unseen, or the hooks cannot be attached or miss known I/O.",
                node.probe_problem.is_some() || !node.unseen_routes.is_empty(),
            ),
        ];
        for (name, help, value) in flags {
            page.family(name, help).sample(&[], u8::from(value));
        }
        page.family("hooks_attached_seconds_total", "Time with all hooks attached.")
            .sample(&[], counters.attached_time.as_secs_f64());
        page.family("hook_available", "1 if this kernel has the hook and accepts its program.");
        for hook in &node.hooks {
            page.sample(&[("hook", &hook.name), ("route", &hook.route)], u8::from(hook.problem.is_none()));
        }
        let reasons = || Reason::ALL.into_iter().map(Reason::name);
        page.family("verdicts_total", "Verdicts, whether carried out or only reported.")
            .by("reason", reasons().zip(counters.verdicts));
        page.family("kills_total", "Jobs killed or requeued.").by("reason", reasons().zip(counters.kills));
        page.family("repeat_notices_total", "Jobs found to be only repeating their I/O, with no verdict.")
            .sample(&[], counters.repeat_notices);
        page.family(
            "idle_notices_total",
            "Jobs found not to be working, with only a trickle of new I/O, and no verdict.",
        )
        .sample(&[], counters.idle_notices);
        page.family("errors_total", "Things that went wrong.").by("kind", ERROR_NAMES.into_iter().zip(counters.errors));
        page.family("unknown_total", "Verdicts that were only reported, and jobs not watched, for want of knowledge.")
            .by("why", Unknown::ALL.map(Unknown::name).into_iter().zip(counters.unknowns));
        page.family(
            "scheduler_calls_total",
            "Calls to the scheduler's controller, and those that its limits left out.",
        )
        .by("result", [("made", counters.scheduler_calls), ("skipped", counters.scheduler_calls_skipped)]);
        page.family("scans_total", "Scans of all jobs.").sample(&[], counters.scans);
        page.family("scan_seconds_total", "Time spent in scans.").sample(&[], counters.scan_time.as_secs_f64());
        page.family("lost_nodes", "Nodes that do not answer, of the jobs that this node leads.")
            .sample(&[], self.lost_nodes);
    }

    fn render_mounts(&self, page: &mut Page, reader: Reader) {
        page.family("mount_responsive", "0 while this network mount does not answer, which holds off every kill.");
        if reader == Reader::Tenant {
            page.by("mount", [("(all)", u8::from(self.mounts.iter().all(|(_, answers)| *answers)))]);
        } else {
            page.by("mount", self.mounts.iter().map(|(point, answers)| (point.as_str(), u8::from(*answers))));
        }
    }

    fn render_job_counts(&self, page: &mut Page) {
        let in_state = |state| self.jobs.iter().filter(|job| job.state == state).count();
        page.family("jobs", "Watched jobs.").by("state", State::ALL.map(|state| (state.name(), in_state(state))));
        let jobs_with = |activity| self.jobs.iter().filter(|job| job.activity == activity).count();
        page.family("jobs_by_activity", "Watched jobs, by what they are doing.")
            .by("activity", Activity::ALL.map(|it| (it.name(), jobs_with(it))));
        let affected = |unknown: Unknown| match unknown {
            Unknown::Spool => self.unreadable_jobs,
            _ => self.jobs.iter().filter(|job| job.unknown.as_deref() == Some(unknown.name())).count(),
        };
        page.family("jobs_unknown", "Jobs that cannot be killed, because of what cannot be seen, read or asked.")
            .by("why", Unknown::ALL.map(|unknown| (unknown.name(), affected(unknown))));
    }

    fn render_jobs(&self, page: &mut Page) {
        // Prometheus keeps the label `job` for the scrape target.
        let each = |value: fn(&JobStatus) -> f64| self.jobs.iter().map(move |job| (job.job.as_str(), value(job)));
        page.family("job_idle_seconds", "The job's observed silence.").by("job_id", each(|job| job.idle_seconds));
        page.family("job_timeout_seconds", "The silence that the job is allowed.")
            .by("job_id", each(|job| job.timeout_seconds));
        page.family("job_longest_gap_seconds", "The job's longest silence that ended.")
            .by("job_id", each(|job| job.longest_gap_seconds));
        page.family("job_info", "1 for the job's partition.");
        for job in &self.jobs {
            page.sample(&[("job_id", &job.job), ("partition", job.partition.as_deref().unwrap_or_default())], 1);
        }
        page.family("job_state", "1 for the job's present state.");
        for job in &self.jobs {
            page.sample(&[("job_id", &job.job), ("state", job.state.name())], 1);
        }
        page.family("job_activity", "1 for what the job is doing.");
        for job in &self.jobs {
            page.sample(&[("job_id", &job.job), ("activity", job.activity.name())], 1);
        }
    }

    fn render_blocked_jobs(&self, page: &mut Page, reader: Reader) {
        let site_mounts = LazyCell::new(SiteMounts::read);
        page.family("job_blocked", "1 while the job waits on this mount.");
        for (job, mount) in self.jobs.iter().filter_map(|job| Some((&job.job, job.mount.as_ref()?))) {
            let is_named = reader == Reader::Owner || site_mounts.contains(mount);
            page.sample(&[("job_id", job), ("mount", if is_named { mount } else { USERS_MOUNT })], 1);
        }
    }
}
