//! When the probes rest, and that no kill comes sooner for it.

use super::*;

/// A job with a timeout of 10 min, which has had its verdict for silence.
fn reported(policy: &str, work: Work) -> World {
    let mut world = World::new(&format!("timeout=600,{policy}"), Role::Alone);
    world.may_rest = true;
    world.work = Some(Reading::Known(work));
    world.pass(seconds(610));
    assert_eq!(world.job.view().state(), State::Stalled);
    world
}

/// Over 20 min, all through which the job does `action`.
fn percent_attached(world: &mut World, action: impl Fn(&mut World)) -> f64 {
    let (end, mut attached) = (world.now + seconds(1200), Duration::ZERO);
    while world.now < end {
        action(world);
        world.pass(TICK);
        attached += TICK * u32::from(world.node.seeing_since.is_some());
    }
    100.0 * attached.div_duration_f64(seconds(1200))
}

#[test]
fn probes_rest_for_a_busy_job_and_delay_its_verdict_by_one_rest_at_most() {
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
    world.pass(seconds(62));
    assert_eq!(world.job.view().state(), State::Killed);
}

#[test]
fn probes_mostly_rest_for_a_job_that_logs_every_20_to_30_seconds() {
    let mut world = World::new("timeout=600", Role::Alone);
    world.may_rest = true;
    let (mut attached, mut total) = (0, 0);
    for gap in (0..200).map(|index| 20 + index * 7 % 11) {
        world.write();
        for _ in 0..gap {
            world.pass(seconds(1));
            attached += u32::from(world.node.seeing_since.is_some());
        }
        total += gap;
    }
    assert!(attached * 4 <= total, "attached for {attached} s of {total}");
    assert!(world.verdicts().is_empty());
}

#[test]
fn probes_do_not_rest_for_a_job_with_a_progress_pattern() {
    for (options, rests) in [("timeout=600", true), ("timeout=600,progress=step", false)] {
        let mut world = World::new(options, Role::Alone);
        (world.may_rest, world.presence) = (true, Presence::Empty);
        world.tell(JobEvent::ProcessJoined);
        world.pass(seconds(10));
        assert_eq!(world.node.seeing_since.is_none(), rests, "{options}");
    }
}

#[test]
fn probes_rest_for_a_reported_job_unless_only_they_show_its_work() {
    for (policy, work, rests) in [
        ("on-busy=report", Work::Computing, true),
        ("on-stall=report", Work::Asleep, true),
        ("on-busy=report", Work::Transferring, false),
        ("on-busy=report", Work::Waiting, false),
        ("fatal=Error", Work::Computing, false),
    ] {
        let mut world = reported(policy, work);
        let percent = percent_attached(&mut world, |_| {});
        assert!(if rests { (0.1..1.0).contains(&percent) } else { percent == 100.0 }, "{policy} {work:?}: {percent}");
        assert_eq!((world.verdicts().len(), world.job.view().idle(world.now)), (1, seconds(1810)));
    }
}

#[test]
fn a_job_that_stops_computing_in_a_rest_dies_after_a_whole_timeout_with_the_probes_attached() {
    for delay in [1, 30, 59] {
        let mut world = reported("on-busy=report", Work::Computing);
        world.pass(seconds(300 + delay));
        let stopped = world.now;
        world.work = Some(Reading::Known(Work::Asleep));
        let mut attached = None;
        while !world.is_killed() {
            attached = world.node.seeing_since;
            world.pass(TICK);
            assert!(world.now < stopped + seconds(665));
        }
        assert!(world.now >= attached.unwrap() + seconds(600));
    }
}

#[test]
fn one_write_in_a_rest_ends_a_report_and_the_record_says_how_long_the_probes_rested() {
    let mut world = reported("on-busy=report", Work::Computing);
    world.pass(seconds(200));
    assert!(world.node.seeing_since.is_none());
    world.write();
    world.pass(seconds(2));
    assert_eq!(world.job.view().state(), State::Running);
    assert!((seconds(200)..seconds(212)).contains(&world.job.view().persisted().totals.gap_error));
}

#[test]
fn writes_that_were_no_progress_with_the_probes_attached_end_no_report_in_a_rest() {
    let mut world = World::new("timeout=600", Role::Alone);
    world.may_rest = true;
    world.work = Some(Reading::Known(Work::Computing));
    let write_to_own_pipe = |world: &mut World| world.last_write_call = world.now;
    world.each_second(610, write_to_own_pipe);
    assert!((3.0..5.0).contains(&percent_attached(&mut world, write_to_own_pipe)));
    assert_eq!((world.verdicts().len(), world.job.view().state()), (1, State::Stalled));

    world.each_second(65, World::write);
    assert_eq!(world.job.view().state(), State::Running);
}

#[test]
fn a_call_that_ends_unseen_restarts_the_clock() {
    let mut world = World::new("timeout=600", Role::Alone);
    world.pass(seconds(500));
    world.missed_open_call = true;
    world.pass(seconds(1));
    world.pass(seconds(590));
    assert!(world.verdicts().is_empty());
    world.pass(seconds(12));
    assert!(world.is_killed());
}
