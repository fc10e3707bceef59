//! Questions to the kernel over netlink, under a deadline.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

use anyhow::{Result, ensure};
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlaBuffer, NlasIterator, parse_i32};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

use crate::os;

/// The kernel puts no more than this in one part of a dump.
const MAX_DATAGRAM_BYTES: usize = 32 * 1024;

pub struct Connection {
    socket: OwnedFd,
    deadline: Instant,
}

impl Connection {
    /// It belongs to the network namespace that the calling thread is in now.
    pub fn open(protocol: SockProtocol, deadline: Instant) -> Result<Self> {
        Ok(Self { socket: socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?, deadline })
    }

    /// Gives `each` the payload of every message in the answer.
    pub fn dump(&self, command: u16, payload: &[u8], each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.exchange(command, NLM_F_DUMP, payload, each)
    }

    /// Asks for one object. `None` if there is none such.
    pub fn get(&self, command: u16, payload: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut answer = None;
        let result = self.exchange(command, 0, payload, |message| {
            answer = Some(message.to_vec());
            Ok(())
        });
        match result {
            Err(cause) if cause.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::NotFound) => {
                Ok(None)
            }
            result => result.map(|()| answer),
        }
    }

    fn exchange(
        &self,
        command: u16,
        flags: u16,
        payload: &[u8],
        mut each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let length = (size_of::<libc::nlmsghdr>() + payload.len()) as u32;
        let (all_flags, sequence_and_port) = (NLM_F_REQUEST | flags, [0; 8]);
        let request =
            [&length.to_ne_bytes()[..], &command.to_ne_bytes(), &all_flags.to_ne_bytes(), &sequence_and_port, payload];
        send(self.socket.as_raw_fd(), &request.concat(), MsgFlags::empty())?;
        let mut datagram = vec![0; MAX_DATAGRAM_BYTES];
        loop {
            let left = self.deadline.checked_duration_since(Instant::now());
            ensure!(
                left.is_some() && os::readable(&[Some(&self.socket)], left)[0],
                "the kernel's answer takes too long"
            );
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
            if flags != NLM_F_DUMP {
                return Ok(());
            }
        }
    }
}

pub fn attributes(bytes: &[u8]) -> Result<Vec<NlaBuffer<'_>>> {
    Ok(NlasIterator::new(bytes)?.collect())
}

pub fn find<'a>(attributes: &[NlaBuffer<'a>], kind: u16) -> Option<&'a [u8]> {
    attributes.iter().find(|attribute| attribute.kind_bare() == kind).map(NlaBuffer::value)
}
