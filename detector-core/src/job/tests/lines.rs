//! Scenarios for `progress` and `fatal`.

use super::*;
use crate::CgroupLifetime;

const PROGRESS: &str = "timeout=10,progress=step";
const FATAL: &str = "timeout=60,fatal=abort";

impl World {
    fn write_match(&mut self) {
        self.write();
        self.stamps.last_match = Some(self.now);
    }

    fn write_fatal_line(&mut self) {
        self.pass(TICK);
        self.write();
        self.stamps.last_fatal = Some(self.now);
        self.pass(TICK);
    }
}

#[test]
fn only_lines_that_match_are_progress() {
    let mut world = World::new(PROGRESS, Role::Alone);
    world.each_second(60, World::write_match);
    world.each_second(9, World::write);
    assert!(world.verdicts().is_empty());
    world.each_second(1, World::write);
    assert_eq!((world.findings(), world.is_killed()), (vec![(Reason::NoProgress, None)], true));
}

#[test]
fn a_match_that_is_new_only_in_a_time_counts_while_the_job_works() {
    for (work, dies) in [(Some(Work::Computing), false), (None, false), (Some(Work::Spinning), true)] {
        let mut world = World { work: work.map(Reading::Known), ..World::new(PROGRESS, Role::Alone) };
        world.write_match();
        world.each_second(60, |world| world.stamps.last_timed_match = Some(world.now));
        assert_eq!((world.verdicts().len(), world.is_killed()), (usize::from(dies), dies));
    }
}

#[test]
fn a_pattern_that_never_matched_kills_only_after_a_launch_timeout() {
    let mut world = World::new(PROGRESS, Role::Alone);
    world.each_second(60, World::write);
    assert_eq!(world.findings(), [(Reason::NoProgress, Some(Restraint::PatternUnmatched))]);

    let mut world = World::new("timeout=10,progress=step,launch-timeout=30", Role::Alone);
    world.write();
    world.is_killed_after(seconds(30));
}

#[test]
fn a_pattern_that_never_matched_holds_off_on_blocked_too() {
    for has_matched in [false, true] {
        let mut world = World::new("timeout=10,progress=step,on-blocked=kill,blocked-timeout=1x", Role::Alone);
        if has_matched {
            world.write_match();
        }
        world.in_storage = true;
        world.each_second(30, World::write);
        assert_eq!((world.verdicts()[0].reason, world.is_killed()), (Reason::BlockedInStorage, has_matched));
    }
}

#[test]
fn a_match_on_another_node_counts_only_if_it_has_the_same_pattern() {
    for (elsewhere, dies) in [(PROGRESS, true), ("progress=epoch", false)] {
        let mut world = World::with_peer(PROGRESS);
        world.peer().pattern_matched = true;
        world.peer().policy = Some(PolicyId::of(&policy(elsewhere)));
        world.pass(seconds(60));
        assert_eq!(world.is_killed(), dies);
    }
}

#[test]
fn unread_text_on_any_node_holds_the_kill_off_while_it_lasts() {
    let ways: [fn(&mut World); 2] =
        [|world| world.stamps.last_unread = Some(world.now), |world| world.peer().since_unread_text = seconds(1)];
    for write_unread_text in ways {
        let mut world = World::with_peer(PROGRESS);
        world.write_match();
        world.each_second(60, write_unread_text);
        assert_eq!(world.findings(), [(Reason::NoProgress, Some(Restraint::Unknown(Unknown::Output)))]);
        world.peer().since_unread_text = Duration::MAX;
        world.pass(seconds(25));
        assert!(world.is_killed());
    }
}

#[test]
fn a_job_with_a_pattern_is_told_once_that_text_went_unread_on_any_node() {
    let ways: [fn(&mut World); 2] =
        [|world| world.stamps.last_unread = Some(world.now), |world| world.peer().since_unread_text = seconds(1)];
    for (policy, expected) in [(PROGRESS, 1), (FATAL, 1), ("timeout=10", 0)] {
        for write_unread_text in ways {
            let mut world = World::with_peer(policy);
            world.each_second(5, World::write_match);
            assert_eq!(world.count(|effect| matches!(effect, JobEffect::UnreadText)), 0);
            world.each_second(50, write_unread_text);
            assert_eq!(world.count(|effect| matches!(effect, JobEffect::UnreadText)), expected, "{policy}");
        }
    }
}

#[test]
fn a_fatal_line_kills_at_once_whatever_the_job_does_next() {
    let mut world = World { actions_finish: false, ..World::new(FATAL, Role::Alone) };
    world.write_fatal_line();
    assert_eq!(world.findings(), [(Reason::FatalOutput, None)]);
    world.each_second(3, World::write);
    world.finish_actions();
    assert!(world.is_killed());
}

#[test]
fn a_fatal_line_from_a_pause_does_not_count() {
    let mut world = World::new(FATAL, Role::Alone);
    world.pause(seconds(5));
    world.write_fatal_line();
    world.pass(seconds(20));
    assert!(world.verdicts().is_empty());
    world.write_fatal_line();
    assert!(world.is_killed());
}

#[test]
fn nor_does_one_from_a_pause_on_another_node() {
    for (since_pause, dies) in [(Duration::ZERO, false), (seconds(1), true)] {
        let mut world = World::with_peer(FATAL);
        world.peer().since_pause = since_pause;
        world.write_fatal_line();
        assert_eq!(world.is_killed(), dies);
    }
}

#[test]
fn nor_one_from_the_program_that_had_the_cgroup_before() {
    let mut world = World { actions_finish: false, ..World::new(FATAL, Role::Alone) };
    world.tell(JobEvent::ProfileChanged(Profile { cgroup: CgroupLifetime::Reused, ..Profile::default() }));
    world.write_fatal_line();
    world.tell(JobEvent::CgroupChanged { lost: true, present: true });
    world.actions_finish = true;
    world.finish_actions();
    world.pass(seconds(30));
    assert!(!world.is_killed());
    world.write_fatal_line();
    assert!(world.is_killed());
}

#[test]
fn a_fatal_line_that_was_reported_does_not_kill_when_the_daemon_is_armed() {
    let mut world = World { actions_finish: false, ..World::new(FATAL, Role::Alone) };
    world.node.disarmed = true;
    world.write_fatal_line();
    (world.node.disarmed, world.actions_finish) = (false, true);
    world.finish_actions();
    world.each_second(70, World::write);
    assert_eq!(world.findings(), [(Reason::FatalOutput, Some(Restraint::Disarmed))]);
    world.write_fatal_line();
    assert!(world.is_killed());
}

#[test]
fn a_fatal_line_during_the_actions_of_a_report_is_not_lost() {
    let mut world = World { actions_finish: false, ..World::new("timeout=10,progress=step,fatal=abort", Role::Alone) };
    world.pass(seconds(11));
    world.write_fatal_line();
    world.actions_finish = true;
    world.finish_actions();
    world.pass(seconds(1));
    assert!(world.is_killed());
}

#[test]
fn the_lead_asks_for_fatal_lines_and_takes_those_of_its_own_pattern() {
    for (elsewhere, dies) in [(FATAL, true), ("fatal=error", false)] {
        let mut world = World::with_peer(FATAL);
        world.each_second(5, World::write);
        world.peer().since_fatal_line = Some(seconds(1));
        world.peer().policy = Some(PolicyId::of(&policy(elsewhere)));
        world.each_second(13, World::write);
        assert_eq!(world.is_killed(), dies);
    }
}

#[test]
fn asking_for_fatal_lines_does_not_put_off_asking_the_scheduler_again() {
    let mut world = World { scheduler_is_down: true, ..World::with_peer(FATAL) };
    world.pass(seconds(200));
    assert_eq!(world.findings(), [(Reason::NoIo, Some(Restraint::Unknown(Unknown::Scheduler)))]);
    world.scheduler_is_down = false;
    world.pass(seconds(95));
    assert!(world.is_killed());
}

#[test]
fn a_wait_for_storage_does_not_put_off_a_fatal_line() {
    let mut world = World { in_storage: true, ..World::new("timeout=60,progress=step,fatal=abort", Role::Alone) };
    world.pass(seconds(10));
    assert_eq!(world.job.view().state(), State::Blocked);
    world.write_fatal_line();
    assert!(world.is_killed());
}

#[test]
fn a_step_gets_its_time_even_if_it_begins_without_a_match() {
    let mut world = World::new(PROGRESS, Role::Alone);
    world.write_match();
    world.pass(seconds(9));
    world.job.set_step_allowance(seconds(20), world.now);
    world.is_killed_after(seconds(30));
}
