//! Scenarios for `on-busy`.

use super::*;

const SPARING: &str = "timeout=10";
const STRICT: &str = "timeout=10,on-busy=kill";

#[test]
fn only_a_job_that_does_not_work_is_killed() {
    let cases = [
        (Some(Reading::Known(Work::Computing)), Activity::Computing, false),
        (Some(Reading::Known(Work::Transferring)), Activity::Transferring, false),
        (Some(Reading::Known(Work::Delegating)), Activity::Delegating, false),
        (Some(Reading::Known(Work::Waiting)), Activity::Waiting, false),
        (Some(Reading::Unknown("no profile".into())), Activity::Unknown, false),
        (None, Activity::Unknown, false),
        (Some(Reading::Known(Work::Spinning)), Activity::Spinning, true),
        (Some(Reading::Known(Work::Asleep)), Activity::Asleep, true),
    ];
    for (work, activity, dies) in cases {
        let mut world = World { work, ..World::new(SPARING, Role::Alone) };
        world.pass(seconds(60));
        assert_eq!(world.findings(), [(Reason::NoIo, (!dies).then_some(Restraint::Busy))]);
        assert_eq!((world.verdicts()[0].activity, world.is_killed()), (activity, dies));
    }
}

#[test]
fn with_on_busy_kill_a_working_job_is_killed_as_any_other() {
    let mut world = World { work: Some(Reading::Known(Work::Computing)), ..World::new(STRICT, Role::Alone) };
    world.is_killed_after(seconds(10));
}

#[test]
fn a_job_gets_a_whole_timeout_from_the_end_of_its_work() {
    for worked in [7, 40] {
        let mut world = World { work: Some(Reading::Known(Work::Computing)), ..World::new(SPARING, Role::Alone) };
        world.pass(seconds(worked));
        world.work = Some(Reading::Known(Work::Spinning));
        world.is_killed_after(seconds(9));
    }
}

#[test]
fn work_that_is_over_before_the_second_confirmation_still_withdraws_the_kill() {
    for work in [Work::Computing, Work::Asleep] {
        let mut world = World { actions_finish: false, ..World::with_peer(SPARING) };
        world.pass(seconds(16));
        if work == Work::Computing {
            world.peer().since_work = seconds(1);
        }
        world.finish_actions();
        assert_eq!(world.is_killed(), work == Work::Asleep);
    }
}

#[test]
fn on_busy_can_ask_for_a_requeue() {
    for (work, outcome) in [(Work::Computing, Outcome::Requeue), (Work::Asleep, Outcome::Kill)] {
        let mut world = World { work: Some(Reading::Known(work)), ..World::with_peer("timeout=10,on-busy=requeue") };
        world.is_killed_after(seconds(10));
        assert_eq!(world.verdicts()[0].outcome, outcome);
    }
}

#[test]
fn on_busy_of_another_node_spares_work_on_the_lead() {
    for (elsewhere, dies) in [(SPARING, false), (STRICT, true)] {
        let mut world = World { work: Some(Reading::Known(Work::Computing)), ..World::with_peer(STRICT) };
        world.peer().policy = Some(PolicyId::of(&policy(elsewhere)));
        world.pass(seconds(60));
        assert_eq!(world.is_killed(), dies);
    }
}

#[test]
fn unmeasured_work_on_another_node_counts_against_a_failure_to_start() {
    for (since_work, dies) in [(Duration::ZERO, false), (Duration::MAX, true)] {
        let mut world = World::with_peer("timeout=60,launch-timeout=10,on-busy=report");
        world.peer().activity = Activity::Progressing;
        world.peer().since_work = since_work;
        world.pass(seconds(20));
        assert_eq!((world.verdicts()[0].reason, world.is_killed()), (Reason::FailedToStart, dies));
    }
}

#[test]
fn work_goes_on_until_a_measurement_shows_that_it_has_ended() {
    let mut world = World { work: Some(Reading::Known(Work::Computing)), ..World::new(SPARING, Role::Alone) };
    world.pass(seconds(5));
    world.write();
    world.work = None;
    world.pass(seconds(8));
    world.work = Some(Reading::Known(Work::Asleep));
    world.is_killed_after(seconds(9));
}

#[test]
fn a_silence_gets_one_warning_and_one_report_however_often_its_work_comes_and_goes() {
    let mut world = World::new(SPARING, Role::Alone);
    let flicker = |world: &mut World| {
        for (work, time) in [(Work::Computing, 5), (Work::Asleep, 9)].repeat(7) {
            world.work = Some(Reading::Known(work));
            world.pass(seconds(time));
        }
        world.work = Some(Reading::Known(Work::Computing));
        world.pass(seconds(5));
        (world.count(|effect| matches!(effect, JobEffect::Warn { .. })), world.verdicts().len())
    };
    assert_eq!(flicker(&mut world), (1, 1));
    world.write();
    assert_eq!(flicker(&mut world), (2, 2));
    world.work = Some(Reading::Known(Work::Asleep));
    world.is_killed_after(seconds(9));
}
