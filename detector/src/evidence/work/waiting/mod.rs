//! Whether a job that does not work waits for something outside that is alive.

mod outsiders;
mod peers;

use anyhow::{Context, Result};
use detector_client::protocol::WaitLink;
use detector_core::{Hearing, Reading, Work, WorkOrder};
use outsiders::Outsiders;
use peers::Peers;

use super::inspection::wait_for;
use crate::evidence::interface::{Listing, OtherNodes, Subject};
use crate::os;
use crate::sockets::LazySockets;
use crate::waits::{Graph, Member, Task, Viewer, chains};

/// What comes within this share of the timeout after the last progress belongs to that, as the start of a download does.
const OPENING_SHARE: f64 = 0.05;

#[derive(Default)]
pub struct Waiting {
    peers: Peers,
    outsiders: Outsiders,
    /// `None` until it has been looked at, and while an outsider has been seen only once.
    reading: Option<Reading<Work>>,
    /// Its threads may stand in a collective: some spin, or a library's are among them.
    may_have_ranks: bool,
    chain: Vec<WaitLink>,
    /// The first period is over.
    has_begun: bool,
}

impl Waiting {
    pub fn reading(&self) -> Option<Reading<Work>> {
        self.reading.clone()
    }

    pub fn chain(&self) -> Vec<WaitLink> {
        self.chain.clone()
    }

    pub fn hearing(&self) -> Hearing {
        self.peers.hearing()
    }

    /// For a period in which the job has worked, or may have. Nothing is looked at then.
    pub fn skip_period(&mut self) {
        self.reading = None;
        self.has_begun = true;
        self.chain.clear();
    }

    pub fn end_period(&mut self, subject: &Subject, listing: &Listing, order: WorkOrder, is_spinning: bool) {
        self.chain.clear();
        let found = self.look(subject, listing, order, is_spinning).context("what it waits for cannot be seen");
        self.reading = found.transpose().map(|is_waiting| is_waiting.map(work).into());
    }

    /// Between the ends of two periods: a verdict must not miss what has come since the last.
    pub fn listen(&mut self, subject: &Subject, listing: &Listing, order: WorkOrder) {
        if self.reading == Some(Reading::Known(Work::Asleep)) {
            let heard = self
                .peers
                .find_outside(subject, listing, &sockets_of(listing), order)
                .context("whom it hears from cannot be seen");
            let is_waiting = heard.map(|heard| {
                self.peers.has_shell_to_outside(subject)
                    || self.any_speaks_for_job(subject, heard.iter().map(|it| it.origin.task))
            });
            self.reading = Some(is_waiting.map(work).into());
        }
    }

    fn look(
        &mut self,
        subject: &Subject,
        listing: &Listing,
        order: WorkOrder,
        is_spinning: bool,
    ) -> Result<Option<bool>> {
        let sockets = sockets_of(listing);
        let heard = self.peers.find_outside(subject, listing, &sockets, order)?;
        self.peers.list_own_sockets(subject, &sockets)?;
        self.peers.list_shells(subject, listing, &sockets)?;
        let member = |it: &crate::evidence::interface::Process| {
            let member = Member::new(it.pid, it.name.clone(), &subject.filtering, subject.conventions);
            Member { counts: member.counts && !it.is_visitor, ..member }
        };
        let members = listing.processes.iter().map(member).collect();
        let mut graph =
            Graph::look(members, &listing.output_writers, &sockets, &subject.contacts, &|| subject.note_progress())?;
        let served = self.outsiders.find_active(&graph.outsiders(), subject, listing, &sockets)?;
        // The probes did not listen before the measurement, but a TCP connection knows when its last data came.
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let heard_before = match subject.other_nodes {
            OtherNodes::None if is_first => {
                graph.hearers_since(os::now().since(order.since + order.timeout.mul_f64(OPENING_SHARE)))
            }
            _ => Vec::new(),
        };

        self.may_have_ranks = is_spinning || graph.has_thread_of_collectives();
        let tasks = heard.iter().map(|it| it.origin.task).chain(served.iter().flatten().copied()).chain(heard_before);
        let is_served = self.any_speaks_for_job(subject, tasks);
        for receipt in heard.iter().filter(|_| is_served) {
            graph.add_answer(subject.contacts.note_answer(receipt), &receipt.origin);
        }
        self.chain = chains(&graph, &[], Viewer(subject.owner)).into_iter().next().unwrap_or_default().links;
        if is_served || graph.has_blocked_output() || self.peers.has_shell_to_outside(subject) {
            return Ok(Some(true));
        }
        anyhow::ensure!(!graph.waits_for_remote_lock(), "the lock that it wants is held on another node");
        Ok(served.map(|_| false))
    }

    /// Whether one of these threads, each of which hears from outside, does so for the job. A side thread does not while
    /// every rank stands in a collective.
    fn any_speaks_for_job(&self, subject: &Subject, tasks: impl Iterator<Item = Task>) -> bool {
        let tasks: Vec<Task> = tasks.collect();
        if tasks.is_empty() || !self.may_have_ranks {
            return !tasks.is_empty();
        }
        let Ok(found) = wait_for(subject, (subject.inspect_stacks)()) else { return true };
        let mut ranks = found.stacks.groups.iter().filter(|group| !group.ranks.is_empty()).peekable();
        let all_stand = !found.stacks.is_partial && ranks.peek().is_some() && ranks.all(|it| it.stack.communicates);
        let is_ranks_own =
            |task: &Task| found.places.iter().any(|it| (it.pid, it.tid) == (task.pid, task.tid) && it.communicates);
        !all_stand || tasks.iter().any(is_ranks_own)
    }
}

fn sockets_of(listing: &Listing) -> LazySockets {
    LazySockets::of([listing.pids(), listing.output_writers.clone()].concat())
}

fn work(is_waiting: bool) -> Work {
    if is_waiting { Work::Waiting } else { Work::Asleep }
}
