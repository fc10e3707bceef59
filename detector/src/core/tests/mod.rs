//! Scenarios, played against a small model of a node.

mod doubt;

use std::time::Duration;

use detector_client::policy::{Outcome, Policy, Settings};
use detector_client::protocol::{Reason, State};

use super::*;

pub const TICK: Duration = Duration::from_millis(100);

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn policy(text: &str) -> Policy {
    Policy::default().with(&Settings::parse(text).unwrap())
}

/// One job, and a world that answers its questions at once.
pub struct World {
    pub watch: Watch,
    pub now: MonotonicTime,
    pub node: Node,
    pub planner: RestPlanner,
    pub may_rest: bool,
    /// Another job, which is silent and so keeps the hooks attached.
    pub neighbour: Option<Watch>,
    pub observation: Stamps,
    pub presence: Presence,
    pub in_storage: bool,
    waiter_counts: bool,
    pub has_written: bool,
    pub finding: Finding,
    pub actions_finish: bool,
    pub checks_finish: bool,
    pub incomplete: bool,
    pub mapped_more: bool,
    pub has_remote_shell: bool,
    pub log: Vec<(MonotonicTime, Order)>,
}

impl World {
    pub fn new(text: &str, role: Role) -> Self {
        let now = MonotonicTime::default() + seconds(1000);
        Self {
            watch: Watch::new(policy(text), role, PersistedState::default(), Presence::Active, now),
            now,
            node: Node {
                seeing_since: Some(now),
                lapse: Duration::ZERO,
                restraint: None,
                unknown: None,
                known_since: MonotonicTime::default(),
                checked: MonotonicTime::default(),
                slowest_mount: SlowAnswer::default(),
                sample_spacing: seconds(1),
            },
            planner: RestPlanner::default(),
            may_rest: false,
            neighbour: None,
            observation: Stamps::default(),
            presence: Presence::Active,
            in_storage: false,
            waiter_counts: true,
            has_written: false,
            finding: Finding::Heard(Others::NONE),
            actions_finish: true,
            checks_finish: true,
            incomplete: false,
            mapped_more: false,
            has_remote_shell: false,
            log: Vec::new(),
        }
    }

    pub fn write(&mut self) {
        self.has_written = true;
        if self.node.seeing_since.is_some() {
            self.observation.has_output = true;
            self.read();
        }
    }

    pub fn read(&mut self) {
        self.observation.last_progress = Some(self.now);
        self.observation.first_progress.get_or_insert(self.now);
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = self.now + TICK;
            while self.step() {}
            let mut demand = Demand::default();
            [&self.watch].into_iter().chain(&self.neighbour).for_each(|it| demand.add(it));
            let (hooks, _) = self.planner.plan(demand, self.may_rest, self.node.seeing_since, self.now);
            self.node.seeing_since = (hooks == ProbeMode::On).then(|| self.node.seeing_since.unwrap_or(self.now));
        }
    }

    fn step(&mut self) -> bool {
        let (mut orders, now) = (Vec::new(), self.now);
        self.watch.step(&self.observation, &self.node, now, &mut orders);
        self.observation.first_progress = None;
        self.node.lapse = Duration::ZERO;
        orders.retain(|order| self.checks_finish || !matches!(order, Order::CheckNode { .. }));
        for &order in &orders {
            match order {
                Order::Sample { .. } => self.watch.sampled(&self.sample(), now),
                Order::Consult { .. } => self.watch.consulted(&Consultation { asked: now, finding: self.finding }, now),
                Order::CheckNode { .. } => self.node.checked = now,
                Order::Verdict(_) if self.actions_finish => self.watch.actions_done(false, now),
                Order::Signal(_) => self.watch.signal_sent(now),
                Order::End(_) => {
                    self.presence = Presence::Empty;
                    self.watch.kill_done(false, now);
                }
                _ => {}
            }
            self.log.push((now, order));
        }
        !orders.is_empty()
    }

    fn sample(&self) -> Sample {
        Sample {
            started: self.now,
            cost: Duration::ZERO,
            presence: self.presence,
            in_storage: self.in_storage,
            waiter_counts: self.waiter_counts,
            mapped_more: self.mapped_more,
            has_written: self.has_written,
            target_seen: false,
            delegates: false,
            has_remote_shell: self.has_remote_shell,
            incomplete: self.incomplete,
        }
    }

    pub fn verdicts(&self) -> Vec<Verdict> {
        self.log.iter().filter_map(|(_, order)| if let Order::Verdict(it) = order { Some(*it) } else { None }).collect()
    }

    pub fn count(&self, wanted: impl Fn(&Order) -> bool) -> usize {
        self.log.iter().filter(|(_, order)| wanted(order)).count()
    }

    /// The job has no verdict for nearly `time`, and is killed just after it.
    #[track_caller]
    pub fn is_killed_after(&mut self, time: Duration) {
        let before = self.verdicts().len();
        self.pass(time - TICK);
        assert_eq!(self.verdicts().len(), before, "too early");
        self.pass(seconds(2));
        assert_eq!(self.watch.state(), State::Killed);
    }
}

#[test]
fn one_warning_comes_first_and_does_not_move_the_deadline() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.pass(seconds(9));
    assert_eq!(world.watch.state(), State::Questionable);
    world.is_killed_after(seconds(1));
    assert_eq!(world.count(|order| matches!(order, Order::Warn { .. })), 1);
}

#[test]
fn progress_clears_a_warning_and_its_gap_is_remembered() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.pass(seconds(9));
    world.write();
    world.is_killed_after(seconds(10));
    assert_eq!(world.count(|order| *order == Order::Recovered), 1);
    assert_eq!(world.watch.memory().longest_gap, seconds(9));
}

#[test]
fn a_reported_job_recovers_and_stalls_again() {
    let mut world = World::new("timeout=10,on-stall=report", Role::Alone);
    world.pass(seconds(50));
    assert_eq!((world.verdicts().len(), world.watch.state()), (1, State::Stalled));
    world.write();
    world.pass(seconds(50));
    assert_eq!(world.verdicts().len(), 2);
    assert_eq!(world.count(|order| matches!(order, Order::End(_))), 0);
}

#[test]
fn arming_gives_a_stalled_job_a_whole_timeout() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.node.restraint = Some(Restraint::Disarmed);
    world.pass(seconds(50));
    assert_eq!(world.verdicts()[0].outcome, Outcome::Report);
    world.node.restraint = None;
    world.is_killed_after(seconds(10));
}

#[test]
fn disarming_stops_a_kill_in_its_grace_time_and_writing_does_not() {
    for disarm in [true, false] {
        let mut world = World::new("timeout=10,signal=TERM,grace=5", Role::Alone);
        world.pass(seconds(12));
        assert_eq!(world.watch.state(), State::Killing);
        world.write();
        world.node.restraint = disarm.then_some(Restraint::Disarmed);
        world.pass(seconds(4));
        assert_eq!(world.count(|order| matches!(order, Order::End(_))), usize::from(!disarm));
    }
}

#[test]
fn startup_holds_the_verdict_whatever_was_written() {
    let mut world = World::new("timeout=10,startup=60", Role::Alone);
    world.pass(seconds(1));
    world.write();
    world.is_killed_after(seconds(59));
}

#[test]
fn reading_is_no_launch() {
    let mut world = World::new("timeout=1h,launch-timeout=10", Role::Alone);
    world.pass(seconds(5));
    world.read();
    world.is_killed_after(seconds(5));
    assert_eq!(world.verdicts()[0].reason, Reason::FailedToStart);
}

#[test]
fn output_from_before_the_watch_is_a_launch() {
    let mut world = World::new("timeout=60,launch-timeout=10", Role::Alone);
    world.has_written = true;
    world.is_killed_after(seconds(60));
}

#[test]
fn a_blocked_job_is_reported_late_and_starts_afresh() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.in_storage = true;
    world.pass(seconds(39));
    assert_eq!(world.watch.state(), State::Blocked);
    world.pass(seconds(60));
    let verdicts: Vec<_> = world.verdicts().iter().map(|verdict| (verdict.reason, verdict.outcome)).collect();
    assert_eq!(verdicts, [(Reason::BlockedInStorage, Outcome::Report)]);
    world.in_storage = false;
    world.is_killed_after(seconds(10));
}

#[test]
fn a_target_that_matched_nothing_never_kills() {
    let mut world = World::new("timeout=10,target=typo", Role::Alone);
    world.pass(seconds(30));
    assert_eq!(world.verdicts()[0].restraint, Some(Restraint::TargetUnmatched));
    world.observation.target_seen = true;
    world.is_killed_after(seconds(10));
}

#[test]
fn the_lead_goes_by_the_least_silent_node_and_the_longest_timeout() {
    let mut world = World::new("timeout=10", Role::Lead);
    world.presence = Presence::Empty;
    world.finding = Finding::Heard(Others { silence: seconds(1), have_processes: true, ..Others::NONE });
    world.pass(seconds(100));
    assert_eq!(world.count(|order| matches!(order, Order::Warn { .. } | Order::Verdict(_))), 0);
    world.finding = Finding::Heard(Others { timeout: seconds(50), have_processes: true, ..Others::NONE });
    world.pass(seconds(40));
    assert!(world.verdicts().is_empty());
    world.pass(seconds(11));
    assert_eq!(world.watch.state(), State::Killed);
}

#[test]
fn a_lost_node_means_a_report_until_it_answers_again() {
    let mut world = World::new("timeout=10", Role::Lead);
    world.finding = Finding::Unanswered;
    world.pass(seconds(30));
    assert!(world.verdicts().is_empty());
    world.finding = Finding::Heard(Others { restraint: Some(Restraint::Unknown(Unknown::NodeLost)), ..Others::NONE });
    world.pass(seconds(30));
    assert_eq!((world.verdicts().len(), world.watch.state()), (1, State::Stalled));
    world.finding = Finding::Heard(Others::NONE);
    world.pass(seconds(16));
    assert_eq!(world.watch.state(), State::Killed);
}

#[test]
fn a_follower_never_decides() {
    let mut world = World::new("timeout=10", Role::Follower);
    world.pass(seconds(100));
    assert_eq!((world.watch.state(), world.watch.idle(world.now)), (State::Running, seconds(100)));
}

#[test]
fn hooks_rest_for_a_busy_job_and_delay_its_verdict_by_one_rest_at_most() {
    let mut world = World::new("timeout=600", Role::Alone);
    world.may_rest = true;
    let mut attached = 0;
    for _ in 0..6000 {
        world.write();
        world.pass(TICK);
        attached += usize::from(world.node.seeing_since.is_some());
    }
    assert!(attached <= 90, "attached for {attached} ticks of 6000");
    world.pass(seconds(599));
    assert!(world.verdicts().is_empty());
    world.pass(seconds(12));
    assert_eq!(world.watch.state(), State::Killed);
}

#[test]
fn a_launch_on_another_node_gets_its_whole_time() {
    let mut world = World::new("timeout=1h,launch-timeout=10", Role::Lead);
    world.presence = Presence::Empty;
    world.pass(seconds(23));
    world.finding = Finding::Heard(Others { have_processes: true, ..Others::NONE });
    world.pass(seconds(10));
    assert!(world.verdicts().is_empty());
    world.pass(seconds(10));
    assert_eq!(world.verdicts()[0].reason, Reason::FailedToStart);
}

#[test]
fn arming_while_the_actions_of_a_report_run_is_not_lost() {
    let mut world = World::new("timeout=10", Role::Alone);
    (world.node.restraint, world.actions_finish) = (Some(Restraint::Disarmed), false);
    world.pass(seconds(11));
    world.node.restraint = None;
    world.pass(seconds(1));
    world.actions_finish = true;
    world.watch.actions_done(true, world.now);
    world.is_killed_after(seconds(10));
}

#[test]
fn the_lead_learns_that_another_node_has_shortened_its_timeout_again() {
    let mut world = World::new("timeout=10", Role::Lead);
    world.finding = Finding::Heard(Others { timeout: seconds(3600), have_processes: true, ..Others::NONE });
    world.pass(seconds(100));
    assert!(world.verdicts().is_empty());
    world.finding = Finding::Heard(Others { timeout: seconds(10), have_processes: true, ..Others::NONE });
    world.pass(seconds(11));
    assert_eq!(world.watch.state(), State::Killed);
}

#[test]
fn startup_holds_off_a_launch_timeout_too() {
    let mut world = World::new("timeout=1h,launch-timeout=10,startup=60", Role::Alone);
    world.is_killed_after(seconds(60));
    assert_eq!(world.verdicts()[0].reason, Reason::FailedToStart);
}

#[test]
fn what_runs_after_a_kill_gets_its_startup_again() {
    let mut world = World::new("timeout=10,startup=60", Role::Alone);
    world.is_killed_after(seconds(60));
    world.presence = Presence::Active;
    world.write();
    world.is_killed_after(seconds(60));
}

#[test]
fn arming_right_after_a_withdrawal_is_not_lost() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.actions_finish = false;
    world.pass(seconds(11));
    let disarmed = Node { restraint: Some(Restraint::Disarmed), ..world.node };
    world.watch.step(&world.observation, &disarmed, world.now, &mut Vec::new());
    world.actions_finish = true;
    world.is_killed_after(seconds(10));
}

#[test]
fn a_step_with_a_longer_timeout_holds_the_job_until_it_ends() {
    let mut world = World::new("timeout=10", Role::Scheduled);
    world.watch.set_step_allowance(seconds(100), world.now);
    world.pass(seconds(105));
    assert!(world.verdicts().is_empty());
    world.watch.set_step_allowance(Duration::ZERO, world.now);
    world.is_killed_after(seconds(10));
}

#[test]
fn a_follower_passes_on_a_longer_launch_timeout_and_what_it_cannot_see() {
    let World { mut watch, node, now, .. } = World::new("launch-timeout=10", Role::Follower);
    watch.set_policy(policy("launch-timeout=5"), now);
    assert!(!watch.memory().launched && !watch.restrains_others(&node));
    watch.set_policy(policy("launch-timeout=1h"), now);
    watch.target_overflows();
    assert!(watch.memory().launched && watch.restrains_others(&node));
}

#[test]
fn the_wait_of_a_process_that_does_not_count_only_stops_the_clock() {
    let mut world = World::new("timeout=100", Role::Alone);
    world.waiter_counts = false;
    for _ in 0..4 {
        world.pass(seconds(20));
        world.in_storage = true;
        world.pass(seconds(50));
        world.in_storage = false;
    }
    world.pass(seconds(19));
    assert!(world.verdicts().is_empty());
    world.pass(seconds(11));
    assert_eq!(world.watch.state(), State::Killed);
}
