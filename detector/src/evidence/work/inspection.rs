//! Puts a sample's questions to the inspector, and waits for its answers.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use crate::evidence::interface::Subject;
use crate::inspect::{Inspector, Task};
use crate::process::credentials;

const LONGEST_QUEUEING: Duration = Duration::from_secs(20);
const LONGEST_INSPECTION: Duration = Duration::from_secs(10);
/// Often enough that the sample is not taken to be stuck.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// Each takes an inspector of their own.
const MAX_USERS: usize = 8;

/// Asks about each item, as the user whose process it belongs to. The answer is `None` for a process that has gone.
pub fn ask_about<Item, Answer: DeserializeOwned>(
    subject: &Subject,
    items: Vec<Item>,
    pid_of: impl Fn(&Item) -> u32,
    task: impl Fn(Vec<Item>) -> Task,
) -> Result<Vec<Option<Answer>>> {
    let mut answers: Vec<Option<Answer>> = items.iter().map(|_| None).collect();
    let mut by_user: BTreeMap<u32, (Vec<usize>, Vec<Item>)> = BTreeMap::new();
    for (position, item) in items.into_iter().enumerate() {
        if let Some(owner) = credentials(pid_of(&item)) {
            let (positions, items) = by_user.entry(owner.uid).or_default();
            positions.push(position);
            items.push(item);
        }
    }
    ensure!(by_user.len() <= MAX_USERS, "its processes belong to over {MAX_USERS} users");
    for (user, (positions, items)) in by_user {
        let found: Vec<Answer> = ask(subject, user, task(items))?;
        ensure!(found.len() == positions.len(), "the inspector's answer makes no sense");
        for (position, answer) in positions.into_iter().zip(found) {
            answers[position] = Some(answer);
        }
    }
    Ok(answers)
}

fn ask<Answer: DeserializeOwned>(subject: &Subject, user: u32, task: Task) -> Result<Answer> {
    // The job's programs may be on that mount, and the inspector would only get stuck there.
    ensure!(!subject.has_outage, "a network mount does not answer");
    let inspection = async {
        let place = subject.inspectors.wait(user, Instant::now() + LONGEST_QUEUEING).await;
        let mut inspector = Inspector::start(place.context("too many other jobs are being inspected")?)?;
        let answer = inspector.ask(task, Instant::now() + LONGEST_INSPECTION).await;
        tokio::spawn(inspector.wait());
        answer.context("the inspector took too long")?
    };
    wait_for(subject, inspection)
}

pub fn wait_for<T>(subject: &Subject, inspection: impl Future<Output = T>) -> T {
    let heartbeat = async {
        loop {
            subject.note_progress();
            sleep(HEARTBEAT).await;
        }
    };
    Handle::current().block_on(async {
        tokio::select! {
            answer = inspection => answer,
            never = heartbeat => never,
        }
    })
}
