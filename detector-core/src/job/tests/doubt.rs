//! Scenarios in which something is unknown, or the job turns out to be well after its verdict.

use super::*;

type Switch = fn(&mut World, bool);

fn restrained(restraint: Option<Restraint>) -> Finding {
    heard(Vote { has_processes: true, ..Vote::abstention() }, restraint)
}

#[test]
fn what_is_unknown_gives_one_report_that_names_it_and_a_whole_timeout_afterwards() {
    let kinds: [(Unknown, Switch); 7] = [
        (Unknown::Mount, |world, on| world.set_unknown(on.then_some(Unknown::Mount))),
        (Unknown::Probes, |world, on| world.set_unknown(on.then_some(Unknown::Probes))),
        (Unknown::Route, |world, on| world.set_unknown(on.then_some(Unknown::Route))),
        (Unknown::Processes, |world, on| world.incomplete = on),
        (Unknown::Scheduler, |world, on| {
            world.finding = Some(restrained(on.then_some(Restraint::Unknown(Unknown::Scheduler))))
        }),
        (Unknown::OtherNode, |world, on| {
            world.finding = Some(restrained(on.then_some(Restraint::Unknown(Unknown::OtherNode))))
        }),
        (Unknown::RemoteProcesses, |world, on| {
            world.has_remote_shell = on;
            world.finding = Some(heard(Vote::abstention(), Some(Restraint::Unknown(Unknown::RemoteProcesses))));
        }),
    ];
    for (unknown, switch) in kinds {
        let mut world = World::new("timeout=10", Role::Lead);
        switch(&mut world, true);
        world.pass(seconds(100));
        let verdicts: Vec<_> = world.verdicts().iter().map(|it| (it.outcome, it.restraint)).collect();
        assert_eq!(verdicts, [(Outcome::Report, Some(Restraint::Unknown(unknown)))]);
        switch(&mut world, false);
        world.pass(seconds(10) - TICK);
        assert_eq!(world.verdicts().len(), 1, "{unknown:?}");
        world.pass(seconds(7));
        assert_eq!(world.job.view().state(), State::Killed, "{unknown:?}");
    }
}

#[test]
fn no_verdict_comes_before_the_node_has_been_checked() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.checks_finish = false;
    world.pass(seconds(30));
    assert!(world.verdicts().is_empty());
    world.checks_finish = true;
    world.pass(TICK);
    assert_eq!(world.job.view().state(), State::Killed);
}

#[test]
fn a_slow_mount_restarts_only_clocks_that_are_short_beside_it() {
    for (timeout, left) in [(10, 10), (100, 95)] {
        let mut world = World::new(&format!("timeout={timeout}"), Role::Alone);
        world.pass(seconds(5));
        world.node.slowest_mount = SlowAnswer { took: seconds(4), came: world.now };
        world.is_killed_after(seconds(left));
    }
}

#[test]
fn a_followers_silence_begins_when_its_outage_ends() {
    let mut world = World::new("timeout=10", Role::Follower);
    world.set_unknown(Some(Unknown::Mount));
    world.pass(seconds(50));
    assert!(world.vote().only_reports);
    (world.node.outage, world.node.recovered_at) = (None, world.now);
    world.pass(seconds(1));
    assert_eq!(world.job.view().idle(world.now), seconds(1));
}

#[test]
fn a_controller_that_returns_after_the_warning_restarts_the_clock() {
    let mut world = World::new("timeout=10", Role::Scheduled);
    world.finding = Some(restrained(Some(Restraint::Unknown(Unknown::Scheduler))));
    world.pass(seconds(9));
    world.finding = Some(restrained(None));
    world.pass(seconds(2));
    world.is_killed_after(seconds(9));
}

#[test]
fn any_sign_of_life_before_the_first_signal_withdraws_the_kill() {
    let changes: [fn(&mut World); 7] = [
        World::write,
        |world| world.tell(JobEvent::Pinged),
        |world| world.pause(seconds(1)),
        |world| world.set_policy("timeout=10,grace=1"),
        |world| world.presence = Presence::Suspended,
        |world| world.in_storage = true,
        |world| {
            world.finding =
                Some(heard(Vote { since_progress: seconds(1), has_processes: true, ..Vote::abstention() }, None))
        },
    ];
    for (index, change) in changes.into_iter().map(Some).chain([None]).enumerate() {
        let mut world = World::new("timeout=10", Role::Lead);
        world.actions_finish = false;
        world.pass(seconds(12));
        if let Some(change) = change {
            change(&mut world);
        }
        world.pass(seconds(2));
        world.finish_actions();
        world.pass(seconds(2));
        let count = |wanted: fn(&JobEffect) -> bool| world.count(wanted);
        let outcome =
            (count(|it| matches!(it, JobEffect::Withdrawn(_))), count(|it| matches!(it, JobEffect::End { .. })));
        assert_eq!(outcome, if change.is_some() { (1, 0) } else { (0, 1) }, "change {index}");
    }
}

#[test]
fn actions_that_may_have_provoked_io_run_again_only_after_a_real_recovery() {
    for (healthy_seconds, runs_again) in [(2, false), (30, true)] {
        let mut world = World::new("timeout=10", Role::Alone);
        world.actions_finish = false;
        world.pass(seconds(11));
        world.write();
        world.finish_actions();
        world.actions_finish = true;
        for _ in 0..healthy_seconds {
            world.pass(seconds(1));
            world.write();
        }
        world.is_killed_after(seconds(10));
        assert_eq!(world.verdicts().iter().map(|it| it.runs_actions).collect::<Vec<_>>(), [true, runs_again]);
    }
}

#[test]
fn only_output_withdraws_a_failure_to_start() {
    for (sign, state) in [(World::read as fn(&mut World), State::Killed), (World::write, State::Running)] {
        let mut world = World::new("launch-timeout=10,on-busy=kill", Role::Alone);
        world.actions_finish = false;
        world.pass(seconds(11));
        sign(&mut world);
        world.finish_actions();
        world.pass(seconds(1));
        assert_eq!(world.job.view().state(), state);
    }
}

#[test]
fn an_outage_in_the_grace_time_holds_off_sigkill() {
    let mut world = World::new("timeout=10,signal=USR1,grace=5", Role::Alone);
    world.pass(seconds(12));
    world.set_unknown(Some(Unknown::Mount));
    world.pass(seconds(60));
    assert_eq!(world.count(|effect| matches!(effect, JobEffect::End { .. })), 0);
    world.set_unknown(None);
    world.pass(seconds(16));
    assert_eq!(world.job.view().state(), State::Killed);
}

#[test]
fn the_last_silence_of_a_reported_job_is_a_gap() {
    let mut world = World::new("timeout=20,on-stall=report", Role::Alone);
    world.write();
    world.pass(seconds(75));
    assert_eq!(world.job.view().open_gap(), seconds(75));
    assert_eq!(world.job.finish(&world.stamps, &NodeView::default(), world.now).longest_gap, seconds(75));
}

#[test]
fn a_rest_rounds_a_gap_up_and_a_pause_is_no_gap() {
    let mut world = World::new("timeout=600", Role::Alone);
    world.may_rest = true;
    for _ in 0..7 {
        world.write();
        world.pass(seconds(25));
    }
    world.pause(seconds(500));
    world.pass(seconds(501));
    world.write();
    world.pass(TICK);
    assert_eq!(world.job.view().longest_gap(), seconds(75));
}

#[test]
fn a_gap_begins_as_early_as_the_sampled_progress_before_it_can_have_been() {
    let mut world = World::new("timeout=600", Role::Alone);
    world.node.sample_spacing = seconds(10);
    world.pass(seconds(1));
    world.mapped_more = true;
    world.pass(seconds(10));
    world.mapped_more = false;
    world.pass(seconds(30));
    world.write();
    world.pass(TICK);
    assert!(world.job.view().longest_gap() >= seconds(40));
}

#[test]
fn the_end_of_a_stuck_sample_restarts_the_clock() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.pass(seconds(9));
    world.tell(JobEvent::SampleStuck);
    assert_eq!(world.job.view().state(), State::Blocked);
    world.is_killed_after(seconds(11));
}

#[test]
fn output_that_blind_probes_missed_is_a_launch() {
    let mut world = World::new("timeout=60,launch-timeout=10", Role::Alone);
    world.set_unknown(Some(Unknown::Probes));
    world.pass(seconds(5));
    world.has_written = true;
    world.set_unknown(None);
    world.node.recovered_at = world.now;
    world.is_killed_after(seconds(60));
}

#[test]
fn a_wait_that_ends_while_the_actions_of_its_report_run_is_over() {
    let mut world = World::new("timeout=10", Role::Alone);
    (world.in_storage, world.actions_finish) = (true, false);
    world.pass(seconds(45));
    (world.in_storage, world.actions_finish) = (false, true);
    world.write();
    world.finish_actions();
    world.pass(seconds(13));
    assert_eq!(world.job.view().state(), State::Killed);
}

#[test]
fn a_lapse_counts_for_a_reported_job_that_had_recovered_before_it() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.incomplete = true;
    world.pass(seconds(11));
    world.write();
    (world.now, world.node.lapse) = (world.now + seconds(9), seconds(9));
    world.tell(JobEvent::Refresh);
    world.incomplete = false;
    world.is_killed_after(seconds(10));
}

#[test]
fn a_stuck_sample_does_not_settle_whether_the_job_has_launched() {
    for has_written in [true, false] {
        let mut world = World { has_written, ..World::new("timeout=60,launch-timeout=10", Role::Alone) };
        world.tell(JobEvent::SampleStuck);
        world.pass(seconds(20));
        assert_eq!(world.is_killed(), !has_written);
    }
}
