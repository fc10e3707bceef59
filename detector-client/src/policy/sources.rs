use super::{ValueError, unexpected};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Write,
    Read,
    Stdout,
    Stderr,
    Meta,
    Ping,
    NetSend,
    NetReceive,
    IpcSend,
    IpcReceive,
}

/// The sources that count as progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sources(u16);

impl Sources {
    pub const DEFAULT: Self =
        Self::of(&[Source::Write, Source::Read, Source::Stdout, Source::Stderr, Source::Meta, Source::Ping]);

    pub const PING: Self = Self::of(&[Source::Ping]);

    const fn of(mut sources: &[Source]) -> Self {
        let mut bits = 0;
        while let [first, rest @ ..] = sources {
            bits |= 1 << *first as u16;
            sources = rest;
        }
        Self(bits)
    }

    pub const fn bits(self) -> u16 {
        self.0
    }

    pub const fn contains(self, source: Source) -> bool {
        self.0 & Self::of(&[source]).0 != 0
    }

    pub const fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(super) fn parse(names: &[String]) -> Result<Self, ValueError> {
        const EXPECTED: &str =
            "one or more of write, read, stdout, stderr, meta, ping, net, ipc and default, as in default,-stderr";
        let mut bits = 0;
        for name in names {
            let (is_removed, source) = name.strip_prefix('-').map_or((false, name.as_str()), |source| (true, source));
            let Self(named) = match source.to_ascii_lowercase().as_str() {
                "write" => Self::of(&[Source::Write]),
                "read" => Self::of(&[Source::Read]),
                "stdout" => Self::of(&[Source::Stdout]),
                "stderr" => Self::of(&[Source::Stderr]),
                "meta" => Self::of(&[Source::Meta]),
                "ping" => Self::of(&[Source::Ping]),
                "net" => Self::of(&[Source::NetSend, Source::NetReceive]),
                "ipc" => Self::of(&[Source::IpcSend, Source::IpcReceive]),
                "net-send" => Self::of(&[Source::NetSend]),
                "ipc-send" => Self::of(&[Source::IpcSend]),
                "default" => Self::DEFAULT,
                _ => return Err(unexpected(name, EXPECTED)),
            };
            bits = if is_removed { bits & !named } else { bits | named };
        }
        // With nothing counted, every job would be killed.
        if bits == 0 { Err(unexpected(&names.join(","), EXPECTED)) } else { Ok(Self(bits)) }
    }
}
