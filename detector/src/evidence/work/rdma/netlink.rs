//! Lists the node's queue pairs, as `rdma resource show qp` does. The numbers are from `rdma/rdma_netlink.h`.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlaBuffer, NlasIterator, parse_i32, parse_u32,
};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

use crate::os;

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
/// The kernel puts no more than this in one part of a dump.
const MAX_DATAGRAM_BYTES: usize = 32 * 1024;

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
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRDMA)?;
    let connection = Connection { socket, deadline: Instant::now() + DEADLINE };
    let (mut devices, mut pairs) = (Vec::new(), Vec::new());
    connection.dump(CMD_GET, &[], |message| {
        devices.extend(number(&attributes(message)?, DEV_INDEX));
        Ok(())
    })?;
    ensure!(!devices.is_empty(), "the daemon's network namespace has no RDMA device");
    for device in devices {
        connection.dump(CMD_RES_QP_GET, &[DefaultNla::new(DEV_INDEX, device.to_ne_bytes().into())], |message| {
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

struct Connection {
    socket: OwnedFd,
    deadline: Instant,
}

impl Connection {
    /// Gives `each` the payload of every message in the answer.
    fn dump(&self, command: u16, arguments: &[DefaultNla], mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        send(self.socket.as_raw_fd(), &dump_request(command, arguments)?, MsgFlags::empty())?;
        let mut datagram = vec![0; MAX_DATAGRAM_BYTES];
        loop {
            let left = self.deadline.checked_duration_since(Instant::now());
            let has_come = left.is_some() && os::readable(&[Some(&self.socket)], left)[0];
            ensure!(has_come, "it takes over {} s", DEADLINE.as_secs());
            let length = recv(self.socket.as_raw_fd(), &mut datagram, MsgFlags::empty())?;
            let mut rest = &datagram[..length];
            while !rest.is_empty() {
                let message = NetlinkBuffer::new(rest)?;
                if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&message.message_type().into()) {
                    // A dump that fails midway has its error in the message that ends it.
                    let code = message.payload().get(..4).map_or(Ok(0), parse_i32)?;
                    ensure!(code >= 0, io::Error::from_raw_os_error(-code));
                    return Ok(());
                }
                each(message.payload())?;
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn dump_request(command: u16, arguments: &[DefaultNla]) -> Result<Vec<u8>> {
    let mut payload = Vec::new();
    arguments.emit(&mut payload)?;
    let length = (size_of::<libc::nlmsghdr>() + payload.len()) as u32;
    let (flags, sequence_and_port) = (NLM_F_REQUEST | NLM_F_DUMP, [0; 8]);
    Ok([&length.to_ne_bytes()[..], &command.to_ne_bytes(), &flags.to_ne_bytes(), &sequence_and_port, &payload].concat())
}

fn attributes(bytes: &[u8]) -> Result<Vec<NlaBuffer<'_>>> {
    Ok(NlasIterator::new(bytes)?.collect())
}

fn find<'a>(attributes: &[NlaBuffer<'a>], kind: u16) -> Option<&'a [u8]> {
    attributes.iter().find(|attribute| attribute.kind_bare() == kind).map(NlaBuffer::value)
}

fn number(attributes: &[NlaBuffer], kind: u16) -> Option<u32> {
    parse_u32(find(attributes, kind)?).ok()
}
