//! Scenarios for each timeout and each restraint.

use super::*;

#[test]
fn one_warning_comes_first_and_does_not_move_the_deadline() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.pass(seconds(9));
    assert_eq!(world.job.view().state(), State::Questionable);
    world.is_killed_after(seconds(1));
    assert_eq!(world.count(|effect| matches!(effect, JobEffect::Warn { .. })), 1);
}

#[test]
fn progress_clears_a_warning_and_its_gap_is_remembered() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.pass(seconds(9));
    world.write();
    world.is_killed_after(seconds(10));
    assert_eq!(world.count(|effect| *effect == JobEffect::Recovered), 1);
    assert_eq!(world.job.view().longest_gap(), seconds(9));
}

#[test]
fn a_reported_job_recovers_and_stalls_again() {
    let mut world = World::new("timeout=10,on-stall=report", Role::Alone);
    world.pass(seconds(50));
    assert_eq!((world.verdicts().len(), world.job.view().state()), (1, State::Stalled));
    world.write();
    world.pass(seconds(50));
    assert_eq!(world.verdicts().len(), 2);
    assert_eq!(world.count(|effect| matches!(effect, JobEffect::End { .. })), 0);
}

#[test]
fn arming_gives_a_stalled_job_a_whole_timeout() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.node.disarmed = true;
    world.pass(seconds(50));
    assert_eq!(world.verdicts()[0].outcome, Outcome::Report);
    world.node.disarmed = false;
    world.is_killed_after(seconds(10));
}

#[test]
fn disarming_stops_a_kill_in_its_grace_time_and_writing_does_not() {
    for disarm in [true, false] {
        let mut world = World::new("timeout=10,signal=TERM,grace=5", Role::Alone);
        world.pass(seconds(12));
        assert_eq!(world.job.view().state(), State::Killing);
        world.write();
        world.node.disarmed = disarm;
        world.pass(seconds(4));
        assert_eq!(world.count(|effect| matches!(effect, JobEffect::End { .. })), usize::from(!disarm));
    }
}

#[test]
fn a_job_that_ends_during_the_last_check_is_requeued_only_after_its_signal_and_without_a_brake() {
    let signal = ",signal=USR1,grace=5";
    for (keys, is_disarmed, is_requeued) in [(signal, false, true), (signal, true, false), ("", false, false)] {
        let mut world = World::with_peer(&format!("timeout=10,on-stall=requeue{keys}"));
        world.last_check_hangs = true;
        world.pass(seconds(30));
        assert_eq!(world.count(|effect| matches!(effect, JobEffect::PrepareEnd { .. })), 1);
        world.node.disarmed = is_disarmed;
        assert_eq!(world.job.finish(&world.stamps, &world.node, world.now).awaits_requeue, is_requeued);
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
    assert_eq!(world.job.view().state(), State::Blocked);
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
    world.stamps.target_seen = true;
    world.is_killed_after(seconds(10));
}

#[test]
fn the_lead_goes_by_the_least_silent_node_and_the_longest_timeout() {
    let mut world = World::new("timeout=10", Role::Lead);
    world.presence = Presence::Empty;
    world.finding = Some(heard(Vote { since_progress: seconds(1), has_processes: true, ..Vote::abstention() }, None));
    world.pass(seconds(100));
    assert_eq!(world.count(|effect| matches!(effect, JobEffect::Warn { .. } | JobEffect::Verdict(_))), 0);
    world.finding = Some(heard(Vote { timeout: seconds(50), has_processes: true, ..Vote::abstention() }, None));
    world.pass(seconds(40));
    assert!(world.verdicts().is_empty());
    world.pass(seconds(11));
    assert_eq!(world.job.view().state(), State::Killed);
}

#[test]
fn a_lost_node_means_a_report_until_it_answers_again() {
    let mut world = World::new("timeout=10", Role::Lead);
    world.finding = Some(Finding::Unanswered);
    world.pass(seconds(30));
    assert!(world.verdicts().is_empty());
    world.finding = Some(heard(Vote::abstention(), Some(Restraint::Unknown(Unknown::NodeLost))));
    world.pass(seconds(30));
    assert_eq!((world.verdicts().len(), world.job.view().state()), (1, State::Stalled));
    world.finding = Some(heard(Vote::abstention(), None));
    world.pass(seconds(16));
    assert_eq!(world.job.view().state(), State::Killed);
}

#[test]
fn a_follower_never_decides() {
    let mut world = World::new("timeout=10", Role::Follower);
    world.pass(seconds(100));
    assert_eq!((world.job.view().state(), world.job.view().idle(world.now)), (State::Running, seconds(100)));
}

#[test]
fn a_launch_on_another_node_gets_its_whole_time() {
    let mut world = World::new("timeout=1h,launch-timeout=10", Role::Lead);
    world.presence = Presence::Empty;
    world.pass(seconds(23));
    world.finding = Some(heard(Vote { has_processes: true, ..Vote::abstention() }, None));
    world.pass(seconds(10));
    assert!(world.verdicts().is_empty());
    world.pass(seconds(10));
    assert_eq!(world.verdicts()[0].reason, Reason::FailedToStart);
}

#[test]
fn arming_while_the_actions_of_a_report_run_is_not_lost() {
    let mut world = World::new("timeout=10", Role::Alone);
    (world.node.disarmed, world.actions_finish) = (true, false);
    world.pass(seconds(11));
    world.node.disarmed = false;
    world.pass(seconds(1));
    world.actions_finish = true;
    world.finish_actions();
    world.is_killed_after(seconds(10));
}

#[test]
fn the_lead_learns_that_a_long_step_on_another_node_has_ended() {
    let mut world = World::new("timeout=10", Role::Lead);
    world.finding = Some(heard(Vote { timeout: seconds(3600), has_processes: true, ..Vote::abstention() }, None));
    world.pass(seconds(100));
    assert!(world.verdicts().is_empty());
    world.finding = Some(heard(Vote { timeout: seconds(10), has_processes: true, ..Vote::abstention() }, None));
    world.pass(seconds(11));
    assert_eq!(world.job.view().state(), State::Killed);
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
    let disarmed = NodeView { disarmed: true, ..world.node };
    world.job.handle(JobEvent::Refresh, &world.stamps, &disarmed, world.now);
    world.actions_finish = true;
    world.is_killed_after(seconds(10));
}

#[test]
fn a_step_with_a_longer_timeout_holds_the_job_until_it_ends() {
    let mut world = World::new("timeout=10", Role::Scheduled);
    world.job.set_step_allowance(seconds(100), world.now);
    world.pass(seconds(105));
    assert!(world.verdicts().is_empty());
    world.job.set_step_allowance(Duration::ZERO, world.now);
    world.is_killed_after(seconds(10));
}

#[test]
fn a_follower_passes_on_what_it_cannot_see() {
    let mut world = World::new("timeout=10", Role::Follower);
    assert!(!world.vote().only_reports);
    world.tell(JobEvent::TargetsOverflowed);
    assert!(world.vote().only_reports);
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
    assert_eq!(world.job.view().state(), State::Killed);
}
