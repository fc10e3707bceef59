//! Keeps a recorded order from being obeyed again, or late. A node obeys only an order that carries a ticket of its own
//! making. The ticket need not be secret, because the order's signature covers it.

use std::collections::BTreeSet;
use std::time::Duration;

use detector_core::MonotonicTime;

use crate::os;

const LIFETIME: Duration = Duration::from_secs(10);

/// Only used tickets are remembered, so asking for many cannot crowd out another's.
pub struct Tickets {
    /// Tells this daemon's tickets from another node's, and from those before a restart.
    epoch: String,
    last_issued: MonotonicTime,
    used: BTreeSet<MonotonicTime>,
}

impl Default for Tickets {
    fn default() -> Self {
        Self { epoch: os::random_hex::<16>(), last_issued: MonotonicTime::default(), used: BTreeSet::new() }
    }
}

impl Tickets {
    pub fn issue(&mut self, now: MonotonicTime) -> String {
        self.last_issued = now.max(self.last_issued + Duration::from_nanos(1));
        format!("{}{}", self.epoch, self.last_issued.0)
    }

    /// When it was issued. `None` if it is not this daemon's, is too old or has been used.
    pub fn redeem(&mut self, ticket: &str, now: MonotonicTime) -> Option<MonotonicTime> {
        let issued = MonotonicTime(ticket.strip_prefix(&self.epoch)?.parse().ok()?);
        self.used = self.used.split_off(&(now - LIFETIME));
        (issued >= now - LIFETIME && issued <= self.last_issued && self.used.insert(issued)).then_some(issued)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_serves_once_soon_and_where_it_was_issued() {
        let (mut tickets, now) = (Tickets::default(), MonotonicTime(1 << 40));
        let [first, second, third] = [(); 3].map(|()| tickets.issue(now));
        assert_eq!(Tickets::default().redeem(&first, now), None);
        assert_eq!([&first, &first, &second].map(|it| tickets.redeem(it, now).is_some()), [true, false, true]);
        assert_eq!([&first, &third].map(|it| tickets.redeem(it, now + 2 * LIFETIME)), [None, None]);
    }
}
