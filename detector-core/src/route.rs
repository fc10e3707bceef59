//! What the probes can see.

use serde::Deserialize;

/// A way for a job to do I/O. A job that may be using an unseen one is only reported, unless the site waives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    ReadWrite,
    Copy,
    Sync,
    Listing,
    Meta,
    Net,
    Aio,
    IoUring,
    Mmap,
}

impl Route {
    pub const fn name(self) -> &'static str {
        match self {
            Self::ReadWrite => "read-write",
            Self::Copy => "copy",
            Self::Sync => "sync",
            Self::Listing => "listing",
            Self::Meta => "meta",
            Self::Net => "net",
            Self::Aio => "aio",
            Self::IoUring => "io-uring",
            Self::Mmap => "mmap",
        }
    }

    pub fn list(routes: &[Self]) -> String {
        routes.iter().map(|route| route.name()).collect::<Vec<_>>().join(", ")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeMode {
    Off,
    /// The probes that slow the most frequent calls are detached.
    Resting,
    On,
}
