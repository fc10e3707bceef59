//! Makes up and changes the keys that say what counts as progress: `on-busy`, `on-repeat`, `progress` and `fatal`.

use std::time::Duration;

use detector_client::policy::{OnRepeat, Outcome, Policy};

use super::cluster::Cluster;
use super::facts::Kind;
use super::random::Random;
use super::run::{MATCHING, RunId};
use crate::core::JobEvent;

const KEYS: usize = 4;
/// How often a job is submitted with each of them, in percent.
const CHANCES: [usize; KEYS] = [45, 45, 20, 15];

pub fn draw_rules(mut policy: Policy, has_scheduler: bool, random: &mut Random) -> Policy {
    for (key, chance) in CHANCES.into_iter().enumerate() {
        if random.percent(chance) {
            draw_key(&mut policy, key, has_scheduler, random);
        }
    }
    if policy.progress.is_some() && random.percent(30) {
        policy.launch_timeout.get_or_insert(random.share(policy.timeout, 100, 200));
    }
    policy
}

fn draw_key(policy: &mut Policy, key: usize, has_scheduler: bool, random: &mut Random) {
    let requeue = if has_scheduler { Outcome::Requeue } else { Outcome::Kill };
    let pattern =
        random.pick(&[Some(MATCHING), Some(MATCHING), Some(MATCHING), Some("a typo"), None]).map(String::from);
    match key {
        0 => policy.on_busy = random.pick(&[Outcome::Report, Outcome::Report, Outcome::Kill, requeue]),
        1 => {
            let verdict = OnRepeat::Verdict(random.pick(&[Outcome::Kill, Outcome::Kill, Outcome::Report, requeue]));
            policy.on_repeat = random.pick(&[OnRepeat::Ignore, OnRepeat::Notify, verdict, verdict, verdict, verdict]);
        }
        2 => policy.progress = pattern,
        _ => policy.fatal = pattern,
    }
}

/// The policy as a release without these keys has it.
pub fn without_rules(policy: Policy) -> Policy {
    Policy { on_busy: Outcome::Kill, on_repeat: OnRepeat::Ignore, progress: None, fatal: None, ..policy }
}

impl Cluster {
    /// The owner runs `iostall set` for one key, on this node or on all.
    pub fn change_rules(&mut self, id: RunId, node: usize) {
        let (run, key, is_everywhere) = (&self.runs[id], self.random.below(KEYS), self.random.percent(40));
        // Each node draws the same value.
        let seed = self.random.below(usize::MAX) as u64;
        let listens = |node: usize| self.daemons[node].is_responsive(self.now) && self.daemons[node].watches(id);
        let parts = run.parts.iter().filter(|it| !it.is_old_release && (is_everywhere || it.node == node));
        for node in parts.map(|part| part.node).filter(|&node| listens(node)).collect::<Vec<_>>() {
            let mut policy = self.runs[id].part(node).policy.clone();
            draw_key(&mut policy, key, self.runs[id].has_scheduler, &mut Random(seed));
            self.set_rules(id, node, policy);
        }
    }

    fn set_rules(&mut self, id: RunId, node: usize, new: Policy) {
        let is_lead = node == self.runs[id].lead();
        let part = self.runs[id].part_mut(node);
        let old = std::mem::replace(&mut part.policy, new.clone());
        if old == new {
            return;
        }
        part.rules_changed = self.now;
        if new.progress != old.progress {
            (part.stamps.last_match, part.has_shown_match) = (None, false);
        }
        if new.fatal != old.fatal {
            part.fatal_set = self.now;
        }
        let is_stricter = (new.progress.is_some() && new.progress != old.progress)
            || (old.repeat_outcome() == Outcome::Report && new.repeat_outcome() != Outcome::Report)
            || (old.busy_outcome() == Outcome::Report && new.busy_outcome() != Outcome::Report);
        let kind = if is_lead && is_stricter { Kind::RulesTightened } else { Kind::RulesChanged };
        self.record(id, kind, Some(node), Duration::ZERO);
        self.tell_job(node, id, JobEvent::PolicyChanged(Box::new(new)));
    }
}
