//! What must hold for any sequence of events. The model keeps its own account of the job, apart from `Job`.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::job::restraints::{self, BRAKES};

const LAUNCH_TIMEOUT: Duration = Duration::from_secs(25);
const OPTIONS: [&str; 7] = [
    "",
    ",signal=TERM,grace=5",
    ",on-stall=report",
    ",on-stall=requeue",
    ",startup=100",
    ",launch-timeout=25",
    ",on-blocked=kill,blocked-timeout=1x",
];

#[derive(Clone, Debug)]
enum Happening {
    Wait(u64),
    Write,
    Ping,
    Suspend(u64),
    Vacate(u64),
    Block(u64),
    Pause(u64),
    DaemonStops(u64),
    DaemonRestarts,
    SetTimeout(u64),
    Disarm(bool),
    PeerWrites,
    PeerExcuses(u64),
    NodeInDoubt(Unknown, u64),
}

fn happening() -> impl Strategy<Value = Happening> {
    prop_oneof![
        6 => (1..90u64).prop_map(Happening::Wait),
        3 => Just(Happening::Write),
        1 => Just(Happening::Ping),
        1 => (1..90u64).prop_map(Happening::Suspend),
        1 => (2..90u64).prop_map(Happening::Vacate),
        1 => (3..90u64).prop_map(Happening::Block),
        1 => (1..90u64).prop_map(Happening::Pause),
        1 => (2..90u64).prop_map(Happening::DaemonStops),
        1 => Just(Happening::DaemonRestarts),
        1 => (30..100u64).prop_map(Happening::SetTimeout),
        1 => any::<bool>().prop_map(Happening::Disarm),
        1 => Just(Happening::PeerWrites),
        1 => (prop::sample::select(&[Unknown::Mount, Unknown::Probes][..]), 1..150u64)
            .prop_map(|(unknown, time)| Happening::NodeInDoubt(unknown, time)),
        1 => (1..30u64).prop_map(Happening::PeerExcuses),
    ]
}

struct Model {
    world: World,
    role: Role,
    options: &'static str,
    timeout: Duration,
    /// The last time at which the job made progress, had an excuse, or could have done I/O unseen.
    innocent_at: MonotonicTime,
    /// The same without progress, which is no launch unless it is output.
    excused_at: MonotonicTime,
    has_launched: bool,
    block_began: MonotonicTime,
    peer_wrote: MonotonicTime,
    checked: usize,
}

impl Model {
    fn new(options: &'static str, role: Role, may_rest: bool) -> Self {
        let mut world = World::new(&format!("timeout=60{options}"), role);
        world.may_rest = may_rest;
        let now = world.now;
        Self {
            world,
            role,
            options,
            timeout: seconds(60),
            innocent_at: now,
            excused_at: now,
            has_launched: false,
            block_began: now,
            peer_wrote: now,
            checked: 0,
        }
    }

    fn pass(&mut self, time: u64, excused: bool, peer_excuses: bool) {
        for _ in 0..time * 10 {
            let next = self.world.now + TICK;
            if excused || self.world.node.seeing_since.is_none() {
                (self.innocent_at, self.excused_at) = (next, next);
            }
            let vote = Vote { since_progress: next.since(self.peer_wrote), has_processes: true, ..Vote::abstention() };
            self.world.finding = Some(if peer_excuses { Finding::Excused } else { heard(vote, None) });
            self.world.pass(TICK);
            self.check_new_verdicts(peer_excuses);
        }
    }

    fn check_new_verdicts(&mut self, peer_excuses: bool) {
        for entry in &self.world.log[self.checked..] {
            let &(at, JobEffect::Verdict(verdict)) = entry else { continue };
            if verdict.outcome != Outcome::Report {
                let (since, limit) = match verdict.reason {
                    Reason::NoIo => (self.innocent_at, self.timeout),
                    Reason::FailedToStart => (self.excused_at, LAUNCH_TIMEOUT),
                    Reason::BlockedInStorage => (self.block_began, self.timeout),
                    other => panic!("these jobs give no cause for {other:?}"),
                };
                assert!(at.since(since) >= limit, "{verdict:?} after {:?} of {limit:?}", at.since(since));
                assert!(restraints::from(BRAKES, &self.world.job.facts, &self.world.node).is_none() && !peer_excuses);
                assert!(verdict.reason != Reason::FailedToStart || !self.has_launched);
                assert!(verdict.reason != Reason::BlockedInStorage || self.world.in_storage);
            }
        }
        self.checked = self.world.log.len();
    }

    fn play(&mut self, happening: &Happening) {
        let (now, world) = (self.world.now, &mut self.world);
        let is_lead = self.role == Role::Lead;
        let is_over = matches!(world.job.view().state(), State::Killing | State::Killed);
        match *happening {
            Happening::Wait(time) => self.pass(time, false, false),
            _ if is_over => {}
            Happening::Write => {
                world.write();
                (self.innocent_at, self.has_launched) = (now, true);
            }
            Happening::Ping => {
                world.tell(JobEvent::Pinged);
                (self.innocent_at, self.has_launched) = (now, true);
            }
            Happening::Suspend(time) => {
                self.spend(time, Presence::Suspended, false);
                self.world.stamps.resumed = Some(self.world.now);
            }
            Happening::Vacate(time) if !is_lead => {
                self.spend(time, Presence::Empty, false);
                self.world.write();
            }
            Happening::Block(time) => {
                self.block_began = now;
                self.spend(time, Presence::Active, true);
                self.world.write();
            }
            Happening::Pause(time) => {
                world.pause(seconds(time));
                self.pass(time, true, false);
            }
            Happening::DaemonStops(time) => {
                world.now = now + seconds(time);
                world.node.lapse = seconds(time);
                (self.innocent_at, self.excused_at) = (world.now, world.now);
            }
            Happening::DaemonRestarts => {
                let (policy, persisted) = (world.job.view().policy().clone(), world.job.view().persisted().clone());
                world.job = new_job(policy, self.role, persisted, world.presence, now);
                world.stamps = Stamps::default();
                (self.innocent_at, self.excused_at) = (now, now);
            }
            Happening::SetTimeout(time) => {
                world.set_policy(&format!("timeout={time}{}", self.options));
                world.planner.wake(now);
                if std::mem::replace(&mut self.timeout, seconds(time)) > seconds(time) {
                    self.innocent_at = now;
                }
            }
            Happening::Disarm(disarm) => {
                world.node.disarmed = disarm;
                self.pass(1, false, false);
            }
            Happening::NodeInDoubt(unknown, time) => {
                world.set_unknown(Some(unknown));
                self.pass(time, true, false);
                self.world.set_unknown(None);
                self.world.node.recovered_at = self.world.now;
            }
            Happening::PeerWrites if is_lead => (self.peer_wrote, self.innocent_at) = (now, now),
            Happening::PeerExcuses(time) if is_lead => self.pass(time, false, true),
            _ => {}
        }
    }

    fn spend(&mut self, time: u64, presence: Presence, in_storage: bool) {
        (self.world.presence, self.world.in_storage) = (presence, in_storage);
        self.pass(time, true, false);
        (self.world.presence, self.world.in_storage) = (Presence::Active, false);
    }
}

fn played() -> impl Strategy<Value = (&'static str, Role, bool, Vec<Happening>)> {
    (
        prop::sample::select(&OPTIONS[..]),
        prop::sample::select(vec![Role::Alone, Role::Lead]),
        any::<bool>(),
        prop::collection::vec(happening(), 0..25),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The model asserts, at each verdict, that a whole timeout of observed silence went before it.
    #[test]
    fn no_kill_comes_early_and_no_verdict_kills_twice((options, role, may_rest, happenings) in played()) {
        let mut model = Model::new(options, role, may_rest);
        for happening in &happenings {
            model.play(happening);
        }
        let mut kill_is_owed = false;
        for (_, effect) in &model.world.log {
            match effect {
                JobEffect::Verdict(verdict) => kill_is_owed = verdict.outcome != Outcome::Report,
                JobEffect::End { .. } => prop_assert!(std::mem::take(&mut kill_is_owed)),
                _ => {}
            }
        }
    }

    #[test]
    fn a_job_that_stays_silent_gets_its_verdict((options, role, may_rest, happenings) in played()) {
        let mut model = Model::new(options, role, may_rest);
        for happening in &happenings {
            model.play(happening);
        }
        // Time for the longest timeout, twice for a lead that learns late of progress elsewhere, a rest and the grace.
        model.pass(220, false, false);
        let ends = !model.world.node.disarmed && !options.contains("report");
        let state = model.world.job.view().state();
        prop_assert!(state == State::Killed || (!ends && state == State::Stalled), "{state:?}");
    }

    #[test]
    fn a_neighbour_that_ends_delays_a_verdict_by_one_rest_at_most(timeout in 50..600u64, share in 0.0..1.0f64) {
        let mut world = World::new(&format!("timeout={timeout}"), Role::Alone);
        (world.may_rest, world.neighbour) = (true, Some(world.job.clone()));
        world.pass(seconds(2));
        world.write();
        let wrote = world.now;
        world.pass(seconds(timeout).mul_f64(share.powi(4)));
        world.neighbour = None;
        let rest = seconds(timeout) / 10;
        world.pass((wrote + seconds(timeout) + rest + TICK * 2).since(world.now));
        prop_assert_eq!(world.job.view().state(), State::Killed);
    }

    #[test]
    fn a_job_that_writes_only_in_the_rests_lives(timeout in 50..600u64, share in 0.05..0.95f64) {
        let mut world = World::new(&format!("timeout={timeout}"), Role::Alone);
        world.may_rest = true;
        for _ in 0..4 {
            // A write that is seen starts a rest, and the one that matters falls inside it.
            world.write();
            world.pass(TICK * 2);
            prop_assert!(world.node.seeing_since.is_none());
            world.pass((seconds(timeout) / 10).mul_f64(share) / 2);
            world.write();
            world.pass(seconds(timeout) - TICK);
        }
        prop_assert!(world.verdicts().is_empty());
        world.pass(seconds(timeout) / 10 + seconds(2));
        prop_assert_eq!(world.job.view().state(), State::Killed);
    }
}
