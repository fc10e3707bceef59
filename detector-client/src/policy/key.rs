/// Declares each key once, with its name, the kind of its value and its help.
macro_rules! keys {
    ($($variant:ident $name:literal $value:literal $help:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Key { $($variant),+ }

        impl Key {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            pub const fn value_name(self) -> &'static str {
                match self { $(Self::$variant => $value),+ }
            }

            pub const fn help(self) -> &'static str {
                match self { $(Self::$variant => $help),+ }
            }
        }
    };
}

keys! {
    Timeout "timeout" "DURATION" "Silence allowed, from 100ms to 365d [default: 1h]",
    Startup "startup" "DURATION" "No stall verdict until this long after the first process appeared",
    LaunchTimeout "launch-timeout" "DURATION" "The first write or output must come within this",
    WarnAt "warn-at" "PERCENT" "Warn at this share of the timeout, or none [default: 80%]",
    WarnSignal "warn-signal" "SIGNAL" "Send this at the warning, to the processes that handle it",
    OnWarn "on-warn" "PROGRAMS" "Programs to run at the warning",
    BlockedTimeout "blocked-timeout" "DURATION" "Silence allowed while waiting inside storage I/O [default: 4x]",
    OnStall "on-stall" "OUTCOME" "kill, report or requeue [default: kill]",
    OnBlocked "on-blocked" "OUTCOME" "The same for a job blocked in storage [default: report]",
    OnBusy "on-busy" "OUTCOME" "The same for a silent job that is still working. kill makes the timeout a strict deadline on I/O [default: report]",
    OnRepeat "on-repeat" "OUTCOME" "notify, ignore, report, kill or requeue, for a job that only repeats its I/O and is not working [default: notify]",
    OnIdle "on-idle" "OUTCOME" "The same for a job that is not working and has only a trickle of new I/O [default: notify]",
    Progress "progress" "REGEX" "Count only new lines of output that match this, and ping",
    Fatal "fatal" "REGEX" "Give the verdict at once when a line of output matches this",
    Scope "scope" "SCOPE" "job; lead, to judge a parallel job by this node or task alone; or pod, to judge each Kubernetes pod by itself [default: job]",
    Signal "signal" "SIGNAL" "Send this first, and SIGKILL after the grace time",
    SignalTo "signal-to" "GLOBS" "The only processes that get warn-signal and signal, by name or by script",
    Grace "grace" "DURATION" "Time from that signal to SIGKILL [default: 30s]",
    Count "count" "SOURCES" "What is progress: write, read, stdout, stderr, meta, ping, net, ipc. 'default' is all but the last two, and '-' takes one out",
    Ignore "ignore" "GLOBS" "Programs, scripts and files whose I/O is not progress, besides the default list",
    DefaultIgnore "default-ignore" "YES|NO" "Whether the default ignore list and the frameworks' monitors are left out [default: yes]",
    Target "target" "GLOBS" "The only programs or scripts whose I/O is progress",
    Action "action" "PROGRAMS" "Programs to run at the verdict, before any signal; 'stacks' runs a debugger",
}

impl Key {
    pub fn named(name: &str) -> Option<Self> {
        let name = name.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|key| key.name() == name)
    }

    /// The key that `name` is, or is a misspelling of.
    pub fn nearest(name: &str) -> Option<Self> {
        Self::named(crate::text::nearest(name, Self::ALL.iter().map(|key| key.name()))?)
    }

    pub const fn is_duration(self) -> bool {
        matches!(self, Self::Timeout | Self::Startup | Self::LaunchTimeout | Self::BlockedTimeout | Self::Grace)
    }

    pub const fn is_pattern(self) -> bool {
        matches!(self, Self::Progress | Self::Fatal)
    }

    pub const fn is_list(self) -> bool {
        matches!(self, Self::Count | Self::Ignore | Self::Target | Self::SignalTo) || self.is_action()
    }

    /// Its values are programs to run.
    pub const fn is_action(self) -> bool {
        matches!(self, Self::Action | Self::OnWarn)
    }
}
