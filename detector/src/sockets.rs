//! Sockets, from the kernel's `sock_diag`. The numbers are from `linux/inet_diag.h` and `linux/unix_diag.h`.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::socket::SockProtocol;

use crate::descriptor::{Open, open_files};
use crate::netlink::{Connection, attributes, find};
use crate::os;
use crate::waits::LONGEST_LOOK;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NO_COOKIE: [u8; 8] = [0xff; 8];
const TCP_MESSAGE_BYTES: usize = 72;
const UNIX_MESSAGE_BYTES: usize = 16;

const ESTABLISHED: u8 = 1;
const TIME_WAIT: u8 = 6;
const LISTEN: u8 = 10;

const INET_DIAG_INFO: u16 = 2;
/// In `struct tcp_info`, in milliseconds.
const LAST_DATA_SENT: usize = 44;
const LAST_DATA_RECEIVED: usize = 52;

const SHOW_NAME_PEER_AND_PENDING: u32 = 1 | 4 | 8;
const UNIX_DIAG_NAME: u16 = 0;
const UNIX_DIAG_PEER: u16 = 2;
const UNIX_DIAG_ICONS: u16 = 3;

/// Each is asked in turn.
const MAX_NETWORKS: usize = 512;

#[derive(Clone, Debug)]
pub struct Tcp {
    /// Zero for a connection that has not been accepted yet.
    pub inode: u64,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    state: u8,
    /// These two are zero unless the socket comes from `find_tcp`.
    pub since_sent: Duration,
    pub since_received: Duration,
}

impl Tcp {
    pub fn is_listening(&self) -> bool {
        self.state == LISTEN
    }

    pub fn is_established(&self) -> bool {
        self.state == ESTABLISHED
    }

    fn parse(message: &[u8]) -> Result<Self> {
        let (fixed, rest) = message.split_at_checked(TCP_MESSAGE_BYTES).context("a socket's record is too short")?;
        let address = |host: usize, port: usize| {
            let host = match i32::from(fixed[0]) {
                libc::AF_INET => IpAddr::from(bytes_at::<4>(fixed, host)),
                _ => IpAddr::from(bytes_at::<16>(fixed, host)).to_canonical(),
            };
            SocketAddr::new(host, u16::from_be_bytes(bytes_at(fixed, port)))
        };
        let info = find(&attributes(rest)?, INET_DIAG_INFO).unwrap_or_default();
        Ok(Self {
            inode: number_at(fixed, 68),
            local: address(8, 4),
            remote: address(24, 6),
            state: fixed[1],
            since_sent: Duration::from_millis(number_at(info, LAST_DATA_SENT)),
            since_received: Duration::from_millis(number_at(info, LAST_DATA_RECEIVED)),
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Unix {
    pub is_listening: bool,
    /// The socket at its other end, or the listener that has yet to accept it.
    pub peer: Option<u64>,
    /// The name of that.
    pub path: Option<String>,
}

/// Zeros if it is not there.
fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

fn number_at(bytes: &[u8], offset: usize) -> u64 {
    u32::from_ne_bytes(bytes_at(bytes, offset)).into()
}

/// One network namespace.
pub struct Network(Connection);

impl Network {
    /// Each namespace that these processes are in, once.
    pub fn all_of(pids: impl IntoIterator<Item = u32>, deadline: Instant) -> Result<Vec<Self>> {
        let (own, mut seen, mut networks) = (fs::read_link("/proc/self/ns/net")?, HashSet::new(), Vec::new());
        let connect = || Connection::open(SockProtocol::NetlinkSockDiag, deadline);
        for path in pids.into_iter().map(|pid| format!("/proc/{pid}/ns/net")) {
            let Some(name) = fs::read_link(&path).ok().filter(|name| !seen.contains(name)) else { continue };
            let Ok(namespace) = File::open(&path) else { continue };
            anyhow::ensure!(networks.len() < MAX_NETWORKS, "there are over {MAX_NETWORKS} network namespaces");
            networks.push(Self(if name == own { connect()? } else { os::in_network(&namespace, connect)? }));
            seen.insert(name);
        }
        Ok(networks)
    }

    /// Anybody's.
    pub fn listeners(&self) -> Result<Vec<Tcp>> {
        self.tcp_sockets(1 << LISTEN, |_| true)
    }

    fn tcp_sockets(&self, states: u32, is_wanted: impl Fn(&Tcp) -> bool) -> Result<Vec<Tcp>> {
        let mut found = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let request =
                [&[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..], &states.to_ne_bytes(), &[0; 48]].concat();
            let take = |message: &[u8]| Tcp::parse(message).map(|socket| found.extend(Some(socket).filter(&is_wanted)));
            self.0.dump(SOCK_DIAG_BY_FAMILY, &request, take).context("the kernel's tcp_diag lists no sockets")?;
        }
        Ok(found)
    }

    /// The socket with these addresses, or else the one that listens at `local`.
    pub fn find_tcp(&self, local: SocketAddr, remote: SocketAddr) -> Result<Option<Tcp>> {
        let host = |address: SocketAddr| match address.ip() {
            IpAddr::V4(host) => [&host.octets()[..], &[0; 12]].concat(),
            IpAddr::V6(host) => host.octets().into(),
        };
        let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let start = [family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0];
        let (ports, interface) = ([local.port().to_be_bytes(), remote.port().to_be_bytes()], [0; 4]);
        let request =
            [&start[..], &[0xff; 4], ports.as_flattened(), &host(local), &host(remote), &interface, &NO_COOKIE];
        self.0.get(SOCK_DIAG_BY_FAMILY, &request.concat())?.map(|message| Tcp::parse(&message)).transpose()
    }

    /// Those of these sockets that are Unix sockets.
    pub fn unix_sockets(&self, wanted: &HashSet<u64>) -> Result<HashMap<u64, Unix>> {
        let mut found: HashMap<u64, Unix> = HashMap::new();
        let (any_inode, show) = ([0; 4], SHOW_NAME_PEER_AND_PENDING.to_ne_bytes());
        let request = [&[libc::AF_UNIX as u8, 0, 0, 0][..], &[0xff; 4], &any_inode, &show, &NO_COOKIE].concat();
        let take = |message: &[u8]| {
            let (fixed, rest) =
                message.split_at_checked(UNIX_MESSAGE_BYTES).context("a socket's record is too short")?;
            let (inode, attributes) = (number_at(fixed, 4), attributes(rest)?);
            let peer = find(&attributes, UNIX_DIAG_PEER).map(|it| number_at(it, 0)).filter(|&peer| peer != 0);
            if wanted.contains(&inode) {
                let socket = found.entry(inode).or_default();
                socket.is_listening = fixed[2] == LISTEN;
                socket.peer = peer.or(socket.peer);
            }
            let pending = find(&attributes, UNIX_DIAG_ICONS).unwrap_or_default().chunks(4).map(|it| number_at(it, 0));
            for client in pending.chain(peer).filter(|client| wanted.contains(client)) {
                let name = find(&attributes, UNIX_DIAG_NAME).map(String::from_utf8_lossy);
                let socket = found.entry(client).or_default();
                socket.peer = Some(inode);
                socket.path = name.map(|name| name.trim_matches('\0').to_owned());
            }
            Ok(())
        };
        self.0.dump(SOCK_DIAG_BY_FAMILY, &request, take).context("the kernel's unix_diag lists no sockets")?;
        Ok(found)
    }
}

/// The sockets of some processes.
pub struct Sockets {
    /// A process that holds each, by its inode.
    pub owners: HashMap<u64, u32>,
    pub networks: Vec<Network>,
    tcp: OnceCell<Vec<(usize, Tcp)>>,
}

/// Listed when they are first needed, since that is slow and many looks need none.
pub struct LazySockets {
    pids: Vec<u32>,
    listed: OnceCell<Sockets>,
}

impl LazySockets {
    pub fn of(pids: Vec<u32>) -> Self {
        Self { pids, listed: OnceCell::new() }
    }

    pub fn get(&self) -> Result<&Sockets> {
        get_or_try(&self.listed, || Sockets::of(&self.pids, Instant::now() + LONGEST_LOOK))
    }
}

fn get_or_try<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(found) => Ok(found),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

/// Whom a job is connected to.
#[derive(Default)]
pub struct Connections {
    pub has_internal: bool,
    /// The processes that are connected to something outside the job on this node, or to another node.
    pub to_outside: HashSet<u32>,
}

impl Sockets {
    pub fn of(pids: &[u32], deadline: Instant) -> Result<Self> {
        let (mut owners, mut holders) = (HashMap::new(), Vec::new());
        for &pid in pids {
            anyhow::ensure!(Instant::now() < deadline, "listing its sockets takes too long");
            for (_, open) in open_files(pid) {
                if let Open::Socket(inode) = open {
                    owners.insert(inode, pid);
                    holders.push(pid);
                }
            }
            holders.dedup();
        }
        Ok(Self { owners, networks: Network::all_of(holders, deadline)?, tcp: OnceCell::new() })
    }

    /// Each with the index of its network.
    pub fn tcp(&self) -> Result<&[(usize, Tcp)]> {
        Ok(get_or_try(&self.tcp, || self.list_tcp())?)
    }

    fn list_tcp(&self) -> Result<Vec<(usize, Tcp)>> {
        let mut found = Vec::new();
        for (index, network) in self.networks.iter().enumerate() {
            let own = network.tcp_sockets(!(1 << TIME_WAIT), |socket| self.owners.contains_key(&socket.inode))?;
            found.extend(own.into_iter().map(|socket| (index, socket)));
        }
        Ok(found)
    }

    pub fn connections(&self) -> Result<Connections> {
        let established = self.tcp()?.iter().filter(|(_, socket)| socket.is_established());
        let own: HashMap<_, u64> =
            established.map(|(network, it)| ((*network, it.local, it.remote), it.inode)).collect();
        let mut found = Connections::default();
        for (&(network, local, remote), inode) in &own {
            if own.contains_key(&(network, remote, local)) {
                found.has_internal = true;
            } else {
                found.to_outside.insert(self.owners[inode]);
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    fn own_sockets() -> Sockets {
        Sockets::of(&[std::process::id()], Instant::now() + Duration::from_mins(1)).unwrap()
    }

    fn inode(socket: impl AsFd) -> u64 {
        rustix::fs::fstat(socket).unwrap().st_ino
    }

    #[test]
    fn a_listener_and_both_ends_of_a_connection_to_it_are_found() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (client, (server, client_address)) = (TcpStream::connect(address).unwrap(), listener.accept().unwrap());
        let sockets = own_sockets();
        let network = &sockets.networks[0];
        assert!(network.listeners().unwrap().iter().any(|it| it.inode == inode(&listener) && it.local == address));
        assert!(sockets.connections().unwrap().has_internal);
        let found = |local, remote| network.find_tcp(local, remote).unwrap().unwrap().inode;
        assert_eq!([found(address, client_address), found(client_address, address)], [inode(server), inode(client)]);
    }

    #[test]
    fn a_unix_socket_leads_to_its_listener_until_it_is_accepted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let client = UnixStream::connect(&path).unwrap();
        let other_end = || {
            let found = own_sockets().networks[0].unix_sockets(&[inode(&client)].into()).unwrap();
            (found[&inode(&client)].peer.unwrap(), found[&inode(&client)].path.clone().unwrap())
        };
        assert_eq!(other_end(), (inode(&listener), path.display().to_string()));
        let (server, _) = listener.accept().unwrap();
        assert_eq!(other_end(), (inode(&server), path.display().to_string()));
    }
}
