//! Scenarios for `on-repeat`.

use super::*;

const KILLING: &str = "timeout=10,on-repeat=kill";

impl World {
    fn notices(&self) -> usize {
        self.count(|effect| matches!(effect, JobEffect::Repeating { .. }))
    }
}

#[test]
fn each_policy_has_its_answer_to_repeats() {
    let cases = [("ignore", 0, 0, false), ("notify", 1, 0, false), ("report", 0, 1, false), ("kill", 0, 1, true)];
    for (value, notices, verdicts, dies) in cases {
        let mut world = World::new(&format!("timeout=10,on-repeat={value}"), Role::Alone);
        world.each_second(10, World::repeat);
        assert_eq!((world.notices(), world.verdicts().len()), (0, 0), "{value}");
        world.each_second(50, World::repeat);
        assert_eq!((world.notices(), world.verdicts().len(), world.is_killed()), (notices, verdicts, dies), "{value}");
        assert!(world.verdicts().iter().all(|verdict| verdict.reason == Reason::Repeating));
    }
}

#[test]
fn a_job_that_repeats_and_works_runs_until_it_stops_working() {
    for (work, notices) in [(Reading::Known(Work::Computing), 0), (Reading::Unknown("no profile".into()), 1)] {
        let mut world = World { work: Some(work), ..World::new(KILLING, Role::Alone) };
        world.each_second(60, World::repeat);
        assert_eq!((world.notices(), world.verdicts().len()), (notices, 0));
        world.work = Some(Reading::Known(Work::Asleep));
        world.each_second(12, World::repeat);
        assert!(world.is_killed());
    }
}

#[test]
fn new_io_or_work_or_a_milder_policy_on_another_node_saves_a_job_that_repeats() {
    let changes: [fn(&mut Vote); 4] = [
        |_| {},
        |vote| {
            *vote = Vote { since_io: seconds(1), since_new_io: seconds(1), since_progress: seconds(1), ..vote.clone() }
        },
        |vote| vote.since_work = Duration::ZERO,
        |vote| vote.policy = Some(PolicyId::of(&policy("timeout=10"))),
    ];
    let deaths = changes.map(|change| {
        let mut world = World::with_peer(KILLING);
        change(world.peer());
        world.each_second(60, World::repeat);
        world.is_killed()
    });
    assert_eq!(deaths, [true, false, false, false]);
}

#[test]
fn a_few_repeats_before_a_hang_are_silence() {
    let mut world = World::new("timeout=10,on-repeat=report", Role::Alone);
    world.each_second(3, World::repeat);
    world.is_killed_after(seconds(9));
    assert_eq!(world.findings(), [(Reason::NoIo, None)]);
}

#[test]
fn a_job_that_was_reported_for_repeats_is_killed_when_it_falls_silent() {
    let mut world = World::new("timeout=10,on-repeat=report", Role::Alone);
    world.each_second(30, World::repeat);
    world.is_killed_after(seconds(9));
}

#[test]
fn repeats_after_a_reported_silence_need_a_whole_timeout() {
    let mut world = World::new("timeout=10,on-stall=report,on-repeat=kill", Role::Alone);
    world.pass(seconds(30));
    world.each_second(10, World::repeat);
    assert_eq!(world.findings(), [(Reason::NoIo, Some(Restraint::Policy))]);
    world.each_second(1, World::repeat);
    assert!(world.is_killed());
}

#[test]
fn repeats_early_in_the_startup_are_not_held_against_a_job_at_its_end() {
    for (repeated, dies) in [(20, false), (60, true)] {
        let mut world = World::new("timeout=10,startup=60,on-stall=report,on-repeat=kill", Role::Alone);
        world.each_second(repeated, World::repeat);
        world.pass(seconds(60));
        assert_eq!(world.is_killed(), dies);
    }
}

#[test]
fn mapped_pages_are_new_io_among_repeats() {
    for (mapped_more, notices) in [(true, 0), (false, 1)] {
        let mut world = World { mapped_more, ..World::new("timeout=10", Role::Alone) };
        world.each_second(60, World::repeat);
        assert_eq!(world.notices(), notices);
    }
}

#[test]
fn a_follower_leaves_the_notice_to_its_lead_even_when_it_is_blocked() {
    for (role, notices) in [(Role::Follower, 0), (Role::Alone, 1)] {
        let mut world = World { in_storage: true, ..World::new("timeout=10,on-repeat=kill,blocked-timeout=10x", role) };
        world.work = Some(Reading::Known(Work::Delegating));
        world.each_second(30, World::repeat);
        assert_eq!((world.job.view().state(), world.notices()), (State::Blocked, notices));
    }
}

#[test]
fn the_owner_is_told_again_after_new_io_on_another_node() {
    for (since_new_io, notices) in [(seconds(1), 2), (Duration::MAX, 1)] {
        let mut world = World::with_peer("timeout=10");
        world.each_second(15, World::repeat);
        world.peer().since_new_io = since_new_io;
        world.each_second(15, World::repeat);
        world.peer().since_new_io = Duration::MAX;
        world.each_second(30, World::repeat);
        assert_eq!(world.notices(), notices);
    }
}
