//! Names the conditions that allow or hold off a kill, so that the simulation can switch each one off and show that it
//! notices. Outside tests they are always on, and this costs nothing.

macro_rules! safeguards {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Safeguard {
            $($name),*
        }

        #[cfg(test)]
        impl Safeguard {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

safeguards! {
    MappedPages
    Pause Suspension NoProcess DetachedProbes Lapse NodeRecovery SlowMount RestraintEnd
    PolicyChange RoleChange Replacement MissedProgress StepEnd
    StorageWait StuckSample Startup StampSlack StepTimeout PeerTimeout
    FreshNodeCheck FreshRound FreshSample FreshVotes
    PeerProgress PeerExcuse RunNotRunning RunOver NodesInDoubt
    LostPeer PeerUnknown SchedulerUnknown Component PeerRestraint
    DownMount BlindProbes UnseenRoute UnseenProcesses RemoteShell
    ReportPolicy DryRun Disarmed TargetUnmatched TargetOverflow Isolated EscapedTasks PartialRun
    Reprieve SecondConfirmation LateBrake
    ProtectedCgroup RunAfterGrace BrakeAfterGrace
    OrderForRun OrderRestrained
    FreshAnswer UnwatchedProcesses
    Working RecentWork FreshWork PeerWork PatternUnmatched UnreadText OldFatalLine
    OtherPolicy PeerPause SilenceEnd
}

#[cfg(test)]
thread_local! {
    /// The safeguard that this thread's cores do without.
    pub static SWITCHED_OFF: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    #[cfg(not(test))]
    pub const fn is_on(self) -> bool {
        true
    }

    #[cfg(test)]
    pub fn is_on(self) -> bool {
        SWITCHED_OFF.get() != Some(self)
    }

    /// `condition`, unless a test has switched this safeguard off.
    pub fn when(self, condition: bool) -> bool {
        condition && self.is_on()
    }
}
