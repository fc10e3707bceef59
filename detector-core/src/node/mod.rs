//! What all of a node's jobs share: its probes, its mounts, the operator's switches, and the times of its scans.

mod checks;
mod probes;
mod rest;
mod volumes;

use std::time::Duration;

use checks::Checks;
pub use checks::SlowAnswer;
use probes::Probes;
pub use rest::{Demand, RestPlanner};

use super::{
    Effect, MonotonicTime, NodeChange, NodeCheck, NodeConfig, ProbeCoverage, ProbeMode, Profile, Reading, Route,
};

const SCANS_PER_TIMEOUT: u32 = 10;
const SHORTEST_SCAN_SPACING: Duration = Duration::from_millis(10);
const USUAL_SCAN_SPACING: Duration = Duration::from_secs(1);
/// With many jobs, scans are further apart.
const SCAN_SPACING_PER_JOB: Duration = Duration::from_millis(5);
/// However many jobs there are.
const FEWEST_SCANS_PER_TIMEOUT: u32 = 100;
const IDLE_SCAN_SPACING: Duration = Duration::from_secs(60);

const CHECKS_PER_TIMEOUT: u32 = 5;
const SHORTEST_CHECK_SPACING: Duration = Duration::from_millis(250);
const LONGEST_CHECK_SPACING: Duration = Duration::from_secs(30);

const SHORTEST_SAMPLE_SPACING: Duration = Duration::from_secs(1);
/// With many silent jobs, the node as a whole takes about one sample in this time.
const SAMPLE_SPACING_PER_JOB: Duration = Duration::from_millis(100);

/// A scan may be this late before the daemon counts as having stood still.
pub const TOLERATED_LAPSE: Duration = Duration::from_secs(1);
const MOUNTS_NAMED: usize = 4;

/// The time between scans while a job with this timeout is watched.
pub fn scan_spacing(timeout: Duration) -> Duration {
    (timeout / SCANS_PER_TIMEOUT).min(USUAL_SCAN_SPACING)
}

/// Whether the daemon stood still for long enough to restart the clock of a job with this timeout.
pub fn is_long_lapse(lapse: Duration, timeout: Duration) -> bool {
    lapse > TOLERATED_LAPSE.min(timeout / 2)
}

#[derive(Debug)]
pub struct Node {
    config: NodeConfig,
    coverage: ProbeCoverage,
    /// The coverage's unseen routes, less those that the site waives.
    unseen_routes: Vec<Route>,
    disarmed: bool,
    probes: Probes,
    rests: RestPlanner,
    checks: Checks,
    volumes: volumes::Volumes,
    /// Names the mounts that are down.
    outage: Option<String>,
    recovered_at: MonotonicTime,
    last_scan: MonotonicTime,
    next_scan: MonotonicTime,
}

/// What a job needs to know of its node at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeView<'a> {
    /// Since when the probes have been attached. `None` while they rest.
    pub seeing_since: Option<MonotonicTime>,
    /// How overdue the scan is: the daemon, or the whole machine, stood still for this long.
    pub lapse: Duration,
    pub dry_run: bool,
    pub disarmed: bool,
    /// Names the network mounts that are down.
    pub outage: Option<&'a str>,
    /// Why the probes' stamps cannot be trusted.
    pub probe_problem: Option<&'a str>,
    pub unseen_routes: &'a [Route],
    /// When the last outage or probe problem ended.
    pub recovered_at: MonotonicTime,
    /// When the newest finished check of the probes and the mounts began.
    pub checked: MonotonicTime,
    pub slowest_mount: SlowAnswer,
    /// The time between samples of a silent job, unless its timeout needs them sooner.
    pub sample_spacing: Duration,
    pub can_ask_peers: bool,
}

impl Node {
    pub(super) fn new(config: NodeConfig, coverage: ProbeCoverage, disarmed: bool, now: MonotonicTime) -> Self {
        let mut node = Self {
            config,
            coverage,
            unseen_routes: Vec::new(),
            disarmed,
            probes: Probes::detached(),
            rests: RestPlanner::default(),
            checks: Checks::default(),
            volumes: volumes::Volumes::default(),
            outage: None,
            recovered_at: MonotonicTime::default(),
            last_scan: now,
            next_scan: now,
        };
        node.apply_waivers();
        node
    }

    /// When `Event::Scan` is due. It must come before any other event that arrives later than this.
    pub fn next_scan(&self) -> MonotonicTime {
        self.next_scan
    }

    pub fn has_just_scanned(&self, now: MonotonicTime) -> bool {
        now.since(self.last_scan) < SHORTEST_SCAN_SPACING
    }

    pub fn is_disarmed(&self) -> bool {
        self.disarmed
    }

    pub fn probes(&self) -> &Probes {
        &self.probes
    }

    pub fn checks(&self) -> &Checks {
        &self.checks
    }

    pub fn has_outage(&self) -> bool {
        self.outage.is_some()
    }

    pub fn unseen_routes(&self) -> &[Route] {
        &self.unseen_routes
    }

    pub(super) fn view(&self, job: &Profile, job_count: usize, now: MonotonicTime) -> NodeView<'_> {
        let view = NodeView {
            seeing_since: self.probes.clocks_run_since(),
            lapse: now.since(self.next_scan),
            dry_run: self.config.dry_run,
            disarmed: self.disarmed,
            outage: self.outage.as_deref(),
            probe_problem: self.probes.problem(),
            unseen_routes: &self.unseen_routes,
            recovered_at: self.recovered_at,
            checked: self.checks.checked,
            slowest_mount: self.checks.slowest_mount,
            sample_spacing: (SAMPLE_SPACING_PER_JOB * job_count as u32).max(SHORTEST_SAMPLE_SPACING),
            can_ask_peers: self.config.can_ask_peers,
        };
        job.volumes.as_ref().map_or(view, |holder| self.volumes.add_to(view, holder))
    }

    pub(super) fn configure(&mut self, config: NodeConfig, now: MonotonicTime) {
        self.config = config;
        self.apply_waivers();
        self.scan_at_once(now);
    }

    pub(super) fn set_disarmed(&mut self, disarmed: bool, now: MonotonicTime) {
        self.disarmed = disarmed;
        self.scan_at_once(now);
    }

    pub(super) fn probes_set(
        &mut self,
        request: u64,
        result: Reading<MonotonicTime>,
        now: MonotonicTime,
        effects: &mut Vec<Effect>,
    ) {
        if self.probes.set(request, result, now, effects) {
            self.scan_at_once(now);
        }
    }

    /// Ends a rest, because a job is new or has changed.
    pub(super) fn wake_probes(&mut self, now: MonotonicTime, effects: &mut Vec<Effect>) {
        self.rests.wake(now);
        self.probes.want(ProbeMode::On, now, effects);
    }

    pub(super) fn request_check(&mut self, after: MonotonicTime, now: MonotonicTime, effects: &mut Vec<Effect>) {
        self.checks.request(after, now, effects);
    }

    pub(super) fn checked(&mut self, mut check: NodeCheck, now: MonotonicTime, effects: &mut Vec<Effect>) {
        let had_fault = self.has_fault();
        let (proof, new_coverage) = (check.proof.take(), check.new_coverage.take());
        self.volumes.checked(std::mem::take(&mut check.volumes_down), now, effects);
        self.checks.finish(check, now, effects);
        let down: Vec<_> = self.checks.mounts_down().take(MOUNTS_NAMED).map(|it| it.to_string_lossy()).collect();
        self.outage = (!down.is_empty()).then(|| down.join(", "));
        if let Some(proof) = &proof {
            self.probes.proved(proof, effects);
        }
        if new_coverage.is_some() || (had_fault && !self.has_fault()) {
            self.recovered_at = now;
        }
        if let Some(coverage) = new_coverage {
            self.coverage = coverage;
            self.apply_waivers();
        }
        self.scan_at_once(now);
    }

    /// Plans the checks, the probes and the next scan for what the jobs need now.
    pub(super) fn scanned(&mut self, demand: Demand, job_count: usize, now: MonotonicTime, effects: &mut Vec<Effect>) {
        let lapse = now.since(self.next_scan);
        if demand.shortest_timeout.is_some_and(|timeout| is_long_lapse(lapse, timeout)) {
            effects.push(Effect::Log(NodeChange::Lapsed(lapse)));
        }
        self.check_routinely(&demand, now, effects);
        let may_rest = self.config.rest && self.coverage.can_rest;
        let (mode, plan_again) = match demand.shortest_timeout {
            Some(timeout) => self.rests.plan(demand, timeout, may_rest, self.probes.clocks_run_since(), now),
            None => self.rests.plan_without_jobs(self.probes.wanted(), self.config.linger, now),
        };
        self.probes.want(mode, now, effects);

        self.last_scan = now;
        let spacing = |timeout: Duration| {
            (SCAN_SPACING_PER_JOB * job_count as u32).min(timeout / FEWEST_SCANS_PER_TIMEOUT).max(scan_spacing(timeout))
        };
        self.next_scan = now + demand.shortest_timeout.map_or(IDLE_SCAN_SPACING, spacing);
        self.scan_by(plan_again.unwrap_or(MonotonicTime::NEVER), now);
        if lapse > TOLERATED_LAPSE {
            effects.push(Effect::SyncSchedulers);
        }
    }

    /// Brings the next scan forward.
    pub(super) fn scan_by(&mut self, at: MonotonicTime, now: MonotonicTime) {
        self.next_scan = self.next_scan.min(at.max(self.last_scan + SHORTEST_SCAN_SPACING).max(now));
    }

    fn scan_at_once(&mut self, now: MonotonicTime) {
        self.next_scan = self.next_scan.min(now);
    }

    /// An outage that ended before the verdict's own check would pass for silence, so the node is also checked while
    /// any job is silent.
    fn check_routinely(&mut self, demand: &Demand, now: MonotonicTime, effects: &mut Vec<Effect>) {
        let spacing = demand.shortest_timeout.map_or(Duration::MAX, |timeout| timeout / CHECKS_PER_TIMEOUT);
        let since = now - spacing.clamp(SHORTEST_CHECK_SPACING, LONGEST_CHECK_SPACING);
        if self.checks.running_since.is_none() && (demand.is_any_silent_since(since) || self.has_fault()) {
            self.checks.request(since, now, effects);
        }
    }

    fn has_fault(&self) -> bool {
        self.outage.is_some() || self.probes.problem().is_some()
    }

    fn apply_waivers(&mut self) {
        self.unseen_routes = self.coverage.unseen_routes.clone();
        self.unseen_routes.retain(|route| !self.config.waived_routes.contains(route));
    }
}
