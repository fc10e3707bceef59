//! Scenarios in which the other nodes and the scheduler answer one question at a time.

use super::*;
use crate::UnwatchedJob;

/// A lead whose deadline has passed, and which has just asked its peer.
fn asking() -> World {
    let mut world = World::new("timeout=10,warn-at=none", Role::Lead);
    world.finding = None;
    world.pass(seconds(11));
    world
}

impl World {
    fn answer(&mut self, vote: Reading<Vote>) {
        self.tell(JobEvent::PeersAnswered(vec![("n2".into(), vote)]));
    }

    fn confirm_run(&mut self) {
        self.tell(JobEvent::SchedulerAnswered(RunStatus::Live(LiveRun { is_running: true, ..LiveRun::default() })));
    }

    /// The peer gives no answer, and the lead asks again.
    fn miss(&mut self) {
        self.answer(Reading::Unknown("down".into()));
        self.confirm_run();
        self.pass(seconds(2));
    }
}

#[test]
fn a_node_is_lost_after_two_misses_in_a_row() {
    let mut world = asking();
    let losses = |world: &World| world.count(|it| matches!(it, JobEffect::PeerLost { .. }));
    world.miss();
    world.answer(Reading::Known(Vote { since_progress: Duration::ZERO, ..Vote::abstention() }));
    world.pass(seconds(11));
    world.miss();
    assert_eq!((losses(&world), world.verdicts().len()), (0, 0));
    world.miss();
    assert_eq!((losses(&world), world.verdicts()[0].restraint), (1, Some(Restraint::Unknown(Unknown::NodeLost))));
}

#[test]
fn processes_that_nobody_watches_hold_the_kill_off() {
    let cases =
        [(UnwatchedJob::HasProcesses, Some(Restraint::Unknown(Unknown::OtherNode))), (UnwatchedJob::Absent, None)];
    for (found, restraint) in cases {
        let mut world = asking();
        world.answer(Reading::Known(Vote::on_unwatched(&Reading::Known(found))));
        world.confirm_run();
        assert_eq!(world.verdicts()[0].restraint, restraint);
    }
}

#[test]
fn the_nodes_are_asked_again_after_a_slow_scheduler() {
    for (delay, questions) in [(1, 1), (3, 2)] {
        let mut world = asking();
        world.actions_finish = false;
        world.answer(Reading::Known(Vote::abstention()));
        world.pass(seconds(delay));
        world.confirm_run();
        assert_eq!((world.count(|it| *it == JobEffect::AskPeers), world.verdicts().len()), (questions, 2 - questions));
    }
}

fn with_nodes(node_count: usize, nodes_in_doubt: bool) -> Profile {
    let placement =
        Placement { node_count: Some(node_count), membership: 0, nodes_in_doubt, leads: true, is_component: false };
    Profile { placement: Some(placement), ..Profile::default() }
}

#[test]
fn nodes_in_doubt_are_settled_even_in_an_outage() {
    let mut world = World::new("timeout=10,warn-at=none", Role::Lead);
    world.finding = None;
    world.tell(JobEvent::ProfileChanged(with_nodes(2, true)));
    world.set_unknown(Some(Unknown::Mount));
    world.pass(seconds(11));
    assert_eq!(world.count(|it| matches!(it, JobEffect::AskScheduler { .. })), 1);
}

#[test]
fn giving_up_a_node_restarts_the_clock() {
    let mut world = World::new("timeout=10", Role::Lead);
    world.tell(JobEvent::ProfileChanged(with_nodes(3, false)));
    world.pass(seconds(9));
    world.tell(JobEvent::ProfileChanged(with_nodes(2, false)));
    world.is_killed_after(seconds(10));
}

#[test]
fn so_does_the_replacement_of_one() {
    let mut world = World::new("timeout=10", Role::Lead);
    world.pass(seconds(9));
    let mut profile = with_nodes(2, false);
    profile.placement.as_mut().unwrap().membership = 1;
    world.tell(JobEvent::ProfileChanged(profile));
    world.is_killed_after(seconds(10));
}

#[test]
fn a_missed_question_is_repeated_for_a_job_that_only_reads() {
    let mut world = World::new("timeout=60,launch-timeout=10,warn-at=none", Role::Lead);
    world.finding = None;
    world.pass(seconds(11));
    world.answer(Reading::Unknown("down".into()));
    world.confirm_run();
    world.pass(TICK);
    world.read();
    world.pass(seconds(7));
    assert_eq!(world.count(|it| *it == JobEffect::AskPeers), 2);
}

#[test]
fn no_kill_is_announced_before_the_scheduler_has_been_asked() {
    let mut world = World::new("timeout=10,launch-timeout=11,warn-at=none", Role::Lead);
    world.finding = None;
    world.pass(seconds(9));
    world.now = world.now + seconds(3);
    world.tell(JobEvent::Refresh);
    // The peer has been reading, so the round about silence ends early. The launch is overdue all the same.
    let reading = || Reading::Known(Vote { since_progress: seconds(1), ..Vote::abstention() });
    world.answer(reading());
    world.pass(seconds(2));
    assert!(world.verdicts().is_empty());
    world.answer(reading());
    world.confirm_run();
    assert_eq!(world.verdicts()[0].reason, Reason::FailedToStart);
}

#[test]
fn a_node_with_another_policy_holds_off_the_kill() {
    let cases = [
        ("count=default:net", "", false),
        ("", "target=python", false),
        ("", "ignore=logger", false),
        ("ignore=logger", "ignore=logger", true),
        ("default-ignore=no", "", false),
        ("on-busy=kill", "", false),
        ("", "on-repeat=report", false),
        ("", "timeout=1h", false),
        ("", "launch-timeout=1h", false),
        ("", "signal=USR1", false),
        ("action=stacks", "", true),
        ("on-stall=requeue", "", true),
    ];
    for (here, elsewhere, dies) in cases {
        let mut world = World::with_peer(&format!("timeout=10,{here}"));
        world.peer().policy = Some(PolicyId::of(&policy(&format!("timeout=10,{elsewhere}"))));
        world.pass(seconds(60));
        assert_eq!(world.is_killed(), dies, "{here} and {elsewhere}");
        assert_eq!(world.verdicts()[0].restraint, (!dies).then_some(Restraint::Unknown(Unknown::Policy)));
    }
}

#[test]
fn a_node_that_has_missed_a_change_is_given_it_before_anything_is_reported() {
    let mut world = World::with_peer("timeout=10,warn-at=none");
    let shared = world.peer().policy.replace(PolicyId::of(&policy("timeout=1h")));
    world.pass(seconds(10) + TICK * 3);
    assert_eq!(world.count(|effect| *effect == JobEffect::SharePolicy(Some(vec!["n2".into()]))), 1);
    world.peer().policy = shared;
    world.pass(seconds(3));
    assert_eq!((world.findings(), world.is_killed()), (vec![(Reason::NoIo, None)], true));
}
