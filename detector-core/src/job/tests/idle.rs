//! Scenarios for `on-idle`.

use super::*;

const KILLING: &str = "timeout=10,on-idle=kill";

impl World {
    fn trickle(&mut self) {
        (self.stamps.last_progress, self.stamps.last_new) = (Some(self.now), Some(self.now));
    }

    /// For each notice, whether the job had been active.
    fn idle_notices(&self) -> Vec<bool> {
        let notice = |(_, effect): &(_, JobEffect)| match effect {
            JobEffect::Idle { was_ever_active, .. } => Some(*was_ever_active),
            _ => None,
        };
        self.log.iter().filter_map(notice).collect()
    }
}

#[test]
fn each_policy_has_its_answer_to_a_trickle_and_gives_it_once() {
    let cases = [("ignore", 0, 0, false), ("notify", 1, 0, false), ("report", 0, 1, false), ("kill", 0, 1, true)];
    for (value, notices, verdicts, dies) in cases {
        let mut world = World::new(&format!("timeout=10,on-idle={value}"), Role::Alone);
        world.each_second(11, World::trickle);
        assert_eq!((world.idle_notices().len(), world.verdicts().len()), (0, 0), "{value}");
        world.each_second(50, World::trickle);
        let found = (world.idle_notices().len(), world.verdicts().len(), world.is_killed());
        assert_eq!(found, (notices, verdicts, dies), "{value}");
        assert_eq!(world.count(|effect| matches!(effect, JobEffect::Recovered)), 0, "{value}");
    }
}

#[test]
fn work_doubt_bulk_io_a_wait_for_storage_and_a_pattern_each_keep_a_job_from_being_idle() {
    let changes: [fn(&mut World); 7] = [
        |_| {},
        |world| world.work = Some(Reading::Known(Work::Computing)),
        |world| world.work = Some(Reading::Unknown("no profile".into())),
        |world| world.work = None,
        |world| world.read(),
        |world| world.in_storage = true,
        |world| world.set_policy("timeout=10,on-idle=kill,progress=step"),
    ];
    let deaths = changes.map(|change| {
        let mut world = World::new(KILLING, Role::Alone);
        world.each_second(60, |world| {
            change(world);
            world.trickle();
        });
        world.is_killed()
    });
    assert_eq!(deaths, [true, false, false, false, false, false, false]);
}

#[test]
fn a_job_that_works_is_measured_seldom_and_is_told_again_each_time_that_it_stops() {
    let mut world = World::new("timeout=10", Role::Alone);
    world.each_second(20, World::trickle);
    world.work = Some(Reading::Known(Work::Computing));
    let mut measured_seconds = 0;
    for _ in 0..100 {
        world.each_second(1, World::trickle);
        measured_seconds += u32::from(world.job.view().work_order(world.now).is_some());
    }
    assert!(measured_seconds <= 22, "{measured_seconds}");
    world.work = Some(Reading::Known(Work::Asleep));
    world.each_second(25, World::trickle);
    assert_eq!(world.idle_notices(), [false, true]);
}

#[test]
fn a_trickle_that_stops_is_silence_and_one_line_after_a_silence_is_no_trickle() {
    let mut world = World::new("timeout=10,on-stall=report", Role::Alone);
    world.each_second(8, World::trickle);
    world.pass(seconds(30));
    world.each_second(5, World::trickle);
    assert_eq!((world.idle_notices(), world.findings()), (vec![], vec![(Reason::NoIo, Some(Restraint::Policy))]));
}

#[test]
fn a_job_that_was_reported_as_idle_is_killed_when_it_falls_silent() {
    let mut world = World::new("timeout=10,on-idle=report", Role::Alone);
    world.each_second(30, World::trickle);
    world.is_killed_after(seconds(9));
}

#[test]
fn every_node_has_to_be_idle_for_the_whole_timeout() {
    for (idle_for, is_idle) in [(Duration::MAX, true), (seconds(5), false), (Duration::ZERO, false)] {
        let [mut killing, mut telling] = [KILLING, "timeout=10"].map(World::with_peer);
        for world in [&mut killing, &mut telling] {
            world.peer().idle_for = idle_for;
            world.each_second(60, World::trickle);
        }
        assert_eq!((killing.is_killed(), !telling.idle_notices().is_empty()), (is_idle, is_idle));
    }
}

#[test]
fn work_during_the_actions_withdraws_the_kill() {
    for (work, dies) in [(Work::Asleep, true), (Work::Computing, false)] {
        let mut world = World { actions_finish: false, ..World::new(KILLING, Role::Alone) };
        world.each_second(15, World::trickle);
        world.work = Some(Reading::Known(work));
        world.finish_actions();
        world.each_second(2, World::trickle);
        assert_eq!(world.is_killed(), dies);
    }
}

#[test]
fn the_probes_stop_resting_for_a_job_that_may_be_idle() {
    let mut world = World { may_rest: true, ..World::new("timeout=100", Role::Alone) };
    world.each_second(300, |world| {
        if world.node.seeing_since.is_some() {
            world.trickle();
        }
    });
    assert_eq!(world.idle_notices().len(), 1);
}
