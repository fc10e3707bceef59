//! Makes up the keys that say what counts as progress, changes a job's policy, and takes each change to its nodes.

use std::cmp::Ordering;
use std::time::Duration;

use detector_client::policy::{OnNoise, Outcome, Policy};

use super::cluster::Cluster;
use super::daemon::Work;
use super::facts::Kind;
use super::random::Random;
use super::run::{MATCHING, RunId};
use crate::{JobEvent, JobId, policy_for_leftovers};

const KEYS: usize = 5;
/// How often a job is submitted with each of them, in percent.
const CHANCES: [usize; KEYS] = [45, 45, 20, 20, 15];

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
    let verdict = OnNoise::Verdict(random.pick(&[Outcome::Kill, Outcome::Kill, Outcome::Report, requeue]));
    let on_noise = random.pick(&[OnNoise::Ignore, OnNoise::Notify, verdict, verdict, verdict, verdict]);
    match key {
        0 => policy.on_busy = random.pick(&[Outcome::Report, Outcome::Report, Outcome::Kill, requeue]),
        1 => policy.on_repeat = on_noise,
        2 => policy.on_idle = on_noise,
        3 => policy.progress = pattern,
        _ => policy.fatal = pattern,
    }
}

impl Cluster {
    /// The owner runs `iostall set` on this node, for one of the keys that say what counts as progress.
    pub fn change_rules(&mut self, id: RunId, node: usize) {
        let mut policy = self.runs[id].policy().clone();
        draw_key(&mut policy, self.random.below(KEYS), self.runs[id].has_scheduler, &mut self.random);
        if self.reaches_lead(id, node) {
            self.change_on_lead(id, policy);
        }
    }

    pub fn change_timeout_or_outcome(&mut self, id: RunId, node: usize) {
        if !self.reaches_lead(id, node) {
            return;
        }
        let (mut policy, lead) = (self.runs[id].policy().clone(), self.runs[id].lead());
        if policy.on_stall == Outcome::Report {
            policy.on_stall = Outcome::Kill;
            self.runs[id].facts.end_early(Kind::ReportPolicy, lead, self.now);
        } else if self.runs[id].has_changed_timeout || self.random.percent(20) {
            policy.on_stall = Outcome::Report;
            self.record(id, Kind::ReportPolicy, Some(lead), Duration::MAX);
        } else {
            policy.timeout = self.random.pick(&[policy.timeout * 2 / 3, policy.timeout * 2]);
            self.runs[id].has_changed_timeout = true;
        }
        self.change_on_lead(id, policy);
    }

    /// The guard of a run tells the daemon.
    pub fn end_command(&mut self, id: RunId) {
        let node = self.runs[id].lead();
        if self.is_listening(node, id) && !self.runs[id].is_over {
            self.record(id, Kind::CommandEnded, Some(node), Duration::MAX);
            self.record(id, Kind::Ping, Some(node), Duration::ZERO);
            self.runs[id].has_changed_timeout = true;
            self.tell_job(node, id, JobEvent::CommandEnded);
            self.change_on_lead(id, policy_for_leftovers(self.runs[id].policy().clone()));
        }
    }

    /// Otherwise a `set` on `node` fails, and changes nothing.
    fn reaches_lead(&self, id: RunId, node: usize) -> bool {
        let lead = self.runs[id].lead();
        let job = self.daemons[lead].core.as_ref().and_then(|core| core.job(JobId(id as u64)));
        let can_talk = node == lead || (self.is_listening(node, id) && self.can_reach(lead));
        can_talk && self.is_listening(lead, id) && job.is_some_and(|job| job.profile().knows_its_nodes())
    }

    fn change_on_lead(&mut self, id: RunId, new: Policy) {
        let (old, lead) = (self.runs[id].policy().clone(), self.runs[id].lead());
        if old == new {
            return;
        }
        if new.fatal != old.fatal {
            self.runs[id].fatal_set = self.now;
        }
        let is_stricter = (new.progress.is_some() && new.progress != old.progress)
            || (old.on_repeat.outcome() == Outcome::Report && new.on_repeat.outcome() != Outcome::Report)
            || (old.on_idle.outcome() == Outcome::Report && new.on_idle.outcome() != Outcome::Report)
            || (old.busy_outcome() == Outcome::Report && new.busy_outcome() != Outcome::Report);
        let kind = match new.timeout.cmp(&old.timeout) {
            Ordering::Less => Kind::TimeoutShortened,
            Ordering::Greater => Kind::TimeoutLengthened,
            Ordering::Equal if is_stricter => Kind::RulesTightened,
            Ordering::Equal => Kind::RulesChanged,
        };
        self.record(id, kind, Some(lead), Duration::ZERO);
        self.put_in_force(id, lead, new);
        self.share_policy(lead, id);
    }

    /// Sends the lead's policy to the others, or on a follower fetches it. Some of these messages are lost.
    pub fn share_policy(&mut self, node: usize, id: RunId) {
        let lead = self.runs[id].lead();
        for follower in self.runs[id].parts[1..].iter().map(|part| part.node).collect::<Vec<_>>() {
            let is_asked_for = node == lead || (node == follower && self.is_listening(lead, id));
            if is_asked_for && self.can_reach(follower) && self.lags(id, follower) {
                if self.random.percent(30) {
                    self.record(id, Kind::LostMessage, Some(follower), Duration::ZERO);
                } else {
                    self.transmit(id, follower, follower, Work::TakePolicy(id));
                }
            }
        }
    }

    pub fn take_policy(&mut self, node: usize, id: RunId) {
        if self.daemons[node].watches(id) && self.lags(id, node) {
            self.put_in_force(id, node, self.leads_policy_on(id, node));
        }
    }

    /// A change does not touch what that node's own configuration ignores.
    fn leads_policy_on(&self, id: RunId, node: usize) -> Policy {
        Policy { ignore: self.runs[id].part(node).policy.ignore.clone(), ..self.runs[id].policy().clone() }
    }

    /// Only the lead has to know whether to requeue the job or to kill it.
    fn lags(&self, id: RunId, node: usize) -> bool {
        let text = |policy: &Policy| format!("{policy:?}").replace("Requeue", "Kill");
        let (own, leads) = (&self.runs[id].part(node).policy, self.leads_policy_on(id, node));
        *own != leads && text(own) != text(&leads)
    }

    fn put_in_force(&mut self, id: RunId, node: usize, new: Policy) {
        let part = self.runs[id].part_mut(node);
        if new.progress != part.policy.progress {
            part.stamps.last_match = None;
            part.has_shown_match = false;
        }
        part.policy = new.clone();
        for follower in self.runs[id].parts[1..].iter().map(|part| part.node).collect::<Vec<_>>() {
            if !self.lags(id, follower) {
                self.runs[id].facts.end_early(Kind::PolicyLags, follower, self.now);
            } else if !self.runs[id].facts.on(follower, self.now).has(Kind::PolicyLags) {
                self.record(id, Kind::PolicyLags, Some(follower), Duration::MAX);
            }
        }
        self.tell_job(node, id, JobEvent::PolicyChanged(Box::new(new)));
    }
}
