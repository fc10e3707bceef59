//! What is going to happen, in order of time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::MonotonicTime;

/// Tasks for the same time keep the order in which they were added.
pub struct Agenda<T> {
    /// Each task's time, its serial number and its index in `tasks`.
    order: BinaryHeap<Reverse<(u64, u64, usize)>>,
    tasks: Vec<Option<T>>,
    free: Vec<usize>,
    added: u64,
}

impl<T> Agenda<T> {
    pub fn new() -> Self {
        Self { order: BinaryHeap::new(), tasks: Vec::new(), free: Vec::new(), added: 0 }
    }

    pub fn add(&mut self, at: MonotonicTime, task: T) {
        let index = self.free.pop().unwrap_or_else(|| {
            self.tasks.push(None);
            self.tasks.len() - 1
        });
        self.tasks[index] = Some(task);
        self.added += 1;
        self.order.push(Reverse((at.0, self.added, index)));
    }

    pub fn next_time(&self) -> Option<MonotonicTime> {
        self.order.peek().map(|Reverse((at, ..))| MonotonicTime(*at))
    }

    pub fn pop(&mut self) -> Option<T> {
        let Reverse((.., index)) = self.order.pop()?;
        self.free.push(index);
        self.tasks[index].take()
    }
}
