//! Whether a job on several nodes hears from outside. No node can tell that alone, since it does not know the
//! addresses and ports that the job has on the others.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use detector_client::protocol::Activity;
use serde::{Deserialize, Serialize};

use crate::{Reading, Vote};

/// What one node knows of the job's connections while the job does not work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hearing {
    /// Those of the job's own sockets there. The ports are in order.
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<u16>,
    /// The peers that have sent to it and are not the job's on that node, and how long ago. The port is zero for a
    /// client of the job's, whose own port lasts only a moment.
    pub peers: Vec<(SocketAddr, Duration)>,
}

/// The sockets of a job's nodes, by address.
#[derive(Clone, Debug, Default)]
pub struct MemberSockets(HashMap<IpAddr, Vec<Vec<u16>>>);

impl MemberSockets {
    pub fn of<'a>(members: impl IntoIterator<Item = &'a Hearing>) -> Self {
        let mut all = Self::default();
        for member in members {
            for &address in &member.addresses {
                all.0.entry(address).or_default().push(member.ports.clone());
            }
        }
        all
    }

    pub fn contains(&self, peer: SocketAddr) -> bool {
        let has_port = |ports: &Vec<u16>| peer.port() == 0 || ports.binary_search(&peer.port()).is_ok();
        self.0.get(&peer.ip()).is_some_and(|members| members.iter().any(has_port))
    }
}

/// Makes each vote count what its node has heard from outside as waiting. `own` is the lead's, and work is measured in
/// periods of this length. Returns the sockets of all nodes.
pub fn count_outside_peers(votes: &mut [(String, Reading<Vote>)], own: &Hearing, period: Duration) -> MemberSockets {
    let members = MemberSockets::of(votes.iter().filter_map(|(_, vote)| Some(&vote.known()?.hearing)).chain([own]));
    for (_, vote) in votes {
        let Reading::Known(vote) = vote else { continue };
        let peers = std::mem::take(&mut vote.hearing).peers;
        let Some(ago) = peers.into_iter().filter(|(peer, _)| !members.contains(*peer)).map(|(_, ago)| ago).min() else {
            continue;
        };
        let ago = if ago <= period { Duration::ZERO } else { ago };
        vote.since_work = vote.since_work.min(ago);
        vote.idle_for = vote.idle_for.min(ago);
        if ago.is_zero() && !vote.activity.is_busy() {
            vote.activity = Activity::Waiting;
        }
    }
    members
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_secs(10);

    /// The follower's `since_work`, if it has heard from this peer so many seconds ago.
    fn since_work(peer: &str, seconds: u64) -> Duration {
        let lead = Hearing { addresses: vec![[10, 0, 0, 1].into()], ports: vec![29_500], peers: Vec::new() };
        let hearing =
            Hearing { peers: vec![(peer.parse().unwrap(), Duration::from_secs(seconds))], ..Hearing::default() };
        let mut votes = [("n2".into(), Reading::Known(Vote { hearing, ..Vote::abstention() }))];
        count_outside_peers(&mut votes, &lead, PERIOD);
        let vote = votes[0].1.known().unwrap();
        assert_eq!(vote.activity == Activity::Waiting, vote.since_work.is_zero());
        vote.since_work
    }

    #[test]
    fn only_a_peer_that_is_none_of_the_jobs_sockets_is_outside() {
        assert_eq!([since_work("10.0.0.1:29500", 1), since_work("10.0.0.1:0", 1)], [Duration::MAX; 2]);
        for outside in ["10.0.0.1:27000", "10.0.0.9:29500", "10.0.0.9:0"] {
            assert_eq!([since_work(outside, 1), since_work(outside, 30)], [Duration::ZERO, 3 * PERIOD], "{outside}");
        }
    }
}
