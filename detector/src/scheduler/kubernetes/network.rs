//! What a survey learns of the network: which nodes have a daemon, and where the kubelet's probes come from.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::container::Container;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// With more, this node is probably the one that is cut off.
const MAX_MISSING: usize = 4;

pub struct Daemons {
    own: Option<IpAddr>,
    /// `None` if the nodes do not ask each other.
    port: Option<u16>,
    missing: BTreeSet<IpAddr>,
}

impl Daemons {
    pub fn new(own: Option<IpAddr>, port: Option<u16>) -> Self {
        Self { own, port, missing: BTreeSet::new() }
    }

    pub async fn answers_at(&mut self, node: Option<IpAddr>) -> bool {
        let Some((node, port)) = node.filter(|_| node != self.own).zip(self.port) else { return true };
        if self.missing.contains(&node) || self.missing.len() >= MAX_MISSING {
            return false;
        }
        let answers = matches!(timeout(CONNECT_TIMEOUT, TcpStream::connect((node, port))).await, Ok(Ok(_)));
        self.missing.extend((!answers).then_some(node));
        answers
    }

    pub fn is_any_missing(&self) -> bool {
        !self.missing.is_empty()
    }
}

/// Each of this node's addresses, with each port of the pod's that the kubelet probes.
pub fn probes_of(pod: &Pod, own: &Container) -> Result<Vec<SocketAddr>> {
    let ports = probed_ports(pod);
    if ports.is_empty() {
        return Ok(Vec::new());
    }
    let interfaces = nix::ifaddrs::getifaddrs().context("this node's addresses cannot be listed")?;
    let address_of = |it: nix::sys::socket::SockaddrStorage| {
        it.as_sockaddr_in().map(|it| IpAddr::from(it.ip())).or(it.as_sockaddr_in6().map(|it| it.ip().into()))
    };
    // What comes over the pod's own loopback is a proxy's, which passes on real requests.
    let addresses = interfaces.filter_map(|it| address_of(it.address?)).filter(|address| !address.is_loopback());
    Ok(addresses.chain(own.node_ip).flat_map(|ip| ports.iter().map(move |&port| SocketAddr::new(ip, port))).collect())
}

fn probed_ports(pod: &Pod) -> BTreeSet<u16> {
    let mut found = BTreeSet::new();
    for container in pod.spec.iter().flat_map(|spec| &spec.containers) {
        let number = |port: &IntOrString| match port {
            IntOrString::Int(number) => Some(*number),
            IntOrString::String(name) => {
                Some(container.ports.iter().flatten().find(|it| it.name.as_ref() == Some(name))?.container_port)
            }
        };
        let port_of = |probe: &Probe| {
            let port = probe.http_get.as_ref().map(|it| &it.port).or(probe.tcp_socket.as_ref().map(|it| &it.port));
            u16::try_from(port.and_then(number).or(probe.grpc.as_ref().map(|it| it.port))?).ok()
        };
        let probes = [&container.liveness_probe, &container.readiness_probe, &container.startup_probe];
        found.extend(probes.into_iter().flatten().filter_map(port_of));
    }
    found
}
