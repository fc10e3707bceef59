//! Scenarios for a lead's orders, and for a run's leftovers.

use detector_client::policy::Signal;

use super::*;
use crate::{LeadOrder, OrderedAction};

/// Whether a follower obeys an order whose verdict came just before `change`.
fn obeys(text: &str, action: OrderedAction, change: fn(&mut World)) -> bool {
    let mut world = World::new(text, Role::Follower);
    world.pass(seconds(20));
    let judged = world.now;
    world.pass(TICK);
    change(&mut world);
    world.tell(JobEvent::Ordered(LeadOrder { action, judged, is_protected: false }));
    assert_eq!(world.count(|effect| matches!(effect, JobEffect::Obey(_) | JobEffect::Decline(_))), 1);
    world.count(|effect| *effect == JobEffect::Obey(action)) == 1
}

#[test]
fn an_order_is_obeyed_only_for_the_judged_run_and_without_a_brake() {
    let obstacles: [fn(&mut World); 5] = [
        |world| world.node.disarmed = true,
        |world| world.node.dry_run = true,
        |world| world.set_unknown(Some(Unknown::Mount)),
        |world| world.tell(JobEvent::WatchedAgain),
        |world| {
            world.presence = Presence::Empty;
            world.pass(seconds(2));
            world.presence = Presence::Active;
            world.write();
        },
    ];
    for action in [
        OrderedAction::WarningSignal(Signal::SIGUSR1),
        OrderedAction::FirstSignal(Signal::SIGTERM),
        OrderedAction::Kill,
    ] {
        assert!(obeys("timeout=10", action, |_| {}));
        assert_eq!(obstacles.map(|obstacle| obeys("timeout=10", action, obstacle)), [false; 5], "{action:?}");
    }
}

#[test]
fn under_scope_lead_only_the_operator_and_the_nodes_own_policy_hold_off_an_order() {
    assert!(obeys("scope=lead", OrderedAction::Kill, |world| world.set_unknown(Some(Unknown::Route))));
    assert!(!obeys("scope=lead", OrderedAction::Kill, |world| world.node.disarmed = true));
    assert!(!obeys("scope=lead,on-stall=report", OrderedAction::Kill, |_| {}));
    assert!(obeys("scope=lead,on-stall=report", OrderedAction::WarningSignal(Signal::SIGUSR1), |_| {}));
}

#[test]
fn leftovers_get_a_silence_of_their_own_and_no_verdict_of_the_commands() {
    for text in ["timeout=10", "timeout=10,count=write"] {
        let mut world = World::new(text, Role::Alone);
        world.pass(seconds(9));
        world.tell(JobEvent::CommandEnded);
        world.pass(seconds(9));
        assert!(!world.is_killed());
        world.pass(seconds(3));
        assert!(world.is_killed() && world.verdicts().is_empty());
        let last = world.job.finish(&world.stamps, &world.node, world.now);
        assert_eq!((last.state, last.persisted.totals.verdicts), (State::Running, Vec::new()));
    }
}
