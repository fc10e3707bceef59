//! Lists the node's queue pairs, as `rdma resource show qp` does. The numbers are from `rdma/rdma_netlink.h`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use netlink_packet_core::{DefaultNla, Emitable, NlaBuffer, parse_u32};
use nix::sys::socket::SockProtocol;

use crate::netlink::{Connection, attributes, find};

const RDMA_NL_NLDEV: u16 = 5 << 10;
const CMD_GET: u16 = RDMA_NL_NLDEV + 1;
const CMD_RES_QP_GET: u16 = RDMA_NL_NLDEV + 10;

const DEV_INDEX: u16 = 1;
const RES_QP: u16 = 19;
const RES_LQPN: u16 = 21;
const RES_RQ_PSN: u16 = 23;
const RES_SQ_PSN: u16 = 24;
const RES_PID: u16 = 28;
const RES_KERN_NAME: u16 = 29;

/// The driver asks the adapter about each queue pair in turn, and a node can have very many.
const DEADLINE: Duration = Duration::from_secs(2);

pub struct QueuePair {
    pub device: u32,
    pub number: u32,
    pub creator: Creator,
    /// For sending and for receiving. One that this type of queue pair lacks is 0.
    pub sequence_numbers: [u32; 2],
}

#[derive(Clone, Copy)]
pub enum Creator {
    Kernel,
    /// The kernel calls it a PID, but it is the thread's ID.
    Thread(u32),
    /// The kernel no longer says whose it is.
    EndedThread,
}

pub fn queue_pairs() -> Result<Vec<QueuePair>> {
    let connection = Connection::open(SockProtocol::NetlinkRDMA, Instant::now() + DEADLINE)?;
    let (mut devices, mut pairs) = (Vec::new(), Vec::new());
    connection.dump(CMD_GET, &[], |message| {
        devices.extend(number(&attributes(message)?, DEV_INDEX));
        Ok(())
    })?;
    ensure!(!devices.is_empty(), "the daemon's network namespace has no RDMA device");
    for device in devices {
        let mut arguments = Vec::new();
        [DefaultNla::new(DEV_INDEX, device.to_ne_bytes().into())].as_slice().emit(&mut arguments)?;
        connection.dump(CMD_RES_QP_GET, &arguments, |message| {
            let Some(table) = find(&attributes(message)?, RES_QP) else { return Ok(()) };
            for entry in attributes(table)? {
                pairs.push(parse_queue_pair(device, &attributes(entry.value())?)?);
            }
            Ok(())
        })?;
    }
    Ok(pairs)
}

fn parse_queue_pair(device: u32, entry: &[NlaBuffer]) -> Result<QueuePair> {
    let creator = match number(entry, RES_PID) {
        Some(tid @ 1..) => Creator::Thread(tid),
        _ if find(entry, RES_KERN_NAME).is_some() => Creator::Kernel,
        _ => Creator::EndedThread,
    };
    let sequence_numbers = [RES_SQ_PSN, RES_RQ_PSN].map(|kind| number(entry, kind).unwrap_or(0));
    Ok(QueuePair { device, number: number(entry, RES_LQPN).context("one has no number")?, creator, sequence_numbers })
}

fn number(attributes: &[NlaBuffer], kind: u16) -> Option<u32> {
    parse_u32(find(attributes, kind)?).ok()
}
