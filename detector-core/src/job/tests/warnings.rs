//! Scenarios for `warn-signal` and `on-warn`.

use super::*;

fn signals(world: &World) -> usize {
    world.count(|effect| matches!(effect, JobEffect::ActAtWarning { signal: Some(_), .. }))
}

/// A hung job that writes a checkpoint for this many seconds after each signal. Returns how many it got.
fn signals_until_killed(checkpoint: u64) -> usize {
    let (mut world, mut handled) = (World::new("timeout=10,warn-signal=USR1", Role::Alone), 0);
    while world.verdicts().is_empty() {
        world.pass(seconds(1));
        if std::mem::replace(&mut handled, signals(&world)) < signals(&world) {
            for _ in 0..checkpoint {
                world.pass(seconds(1));
                world.write();
            }
        }
        assert!(handled < 10, "it would live for ever");
    }
    handled
}

#[test]
fn checkpoints_do_not_keep_a_hung_job_alive() {
    assert_eq!([0, 2, 35].map(signals_until_killed), [1, 1, 3]);
}

#[test]
fn a_job_that_has_recovered_is_signalled_at_its_next_warning() {
    let mut world = World::new("timeout=10,warn-signal=USR1", Role::Alone);
    world.pass(seconds(9));
    for _ in 0..20 {
        world.write();
        world.pass(seconds(1));
    }
    world.pass(seconds(8));
    assert_eq!((signals(&world), world.verdicts().len()), (2, 0));
}

#[test]
fn a_brake_holds_the_signal_and_not_the_actions() {
    let mut world = World::new("timeout=10,warn-signal=USR1", Role::Alone);
    world.node.dry_run = true;
    world.pass(seconds(9));
    assert_eq!(world.count(|effect| matches!(effect, JobEffect::ActAtWarning { signal: None, .. })), 1);
    assert_eq!(signals(&world), 0);
}
