//! The guests, and the tests that each one runs. Emulation is slow, so no guest runs everything by default.

use super::kernel::KernelPackage;
use super::qemu::Processor;
use super::root::Root;

#[derive(Clone, Copy)]
pub struct Guest {
    pub name: &'static str,
    pub processor: Processor,
    pub qemu_flags: &'static [&'static str],
    pub kernel: KernelPackage,
    /// Loaded besides those that every guest has.
    pub modules: &'static [&'static str],
    pub root: Root,
    /// `v2`, `v1`, or `systemd` to boot that.
    pub cgroups: &'static str,
    /// `None` leaves the choice to the daemon, as the default configuration does.
    pub backend: Option<&'static str>,
    /// The Slurm release that is installed in its root.
    pub slurm: Option<&'static str>,
    /// The tests' times are multiplied by this.
    pub slowdown: u32,
    pub threads: u32,
    /// Parts of the names of the tests that it runs.
    pub tests: &'static [&'static str],
    /// Those of them that run only with `--full`. If that is all, the guest boots only then.
    pub full_only: &'static [&'static str],
    /// Those of them that cannot run in this guest.
    pub skips: &'static [&'static str],
}

impl Guest {
    pub fn is_full_only(&self) -> bool {
        self.full_only == self.tests
    }

    const fn only_in_full(self) -> Self {
        Self { full_only: self.tests, ..self }
    }
}

const LINUX_6_1: Guest = Guest {
    name: "6.1",
    processor: Processor::X86,
    qemu_flags: &[],
    kernel: KernelPackage { suite: "bookworm", name: "linux-image-amd64" },
    modules: &[],
    root: Root::Host(&[]),
    cgroups: "v2",
    backend: Some("vfs"),
    slurm: None,
    slowdown: 3,
    // With more, the jobs that loop keep each other waiting for the processor, and a starting daemon starves.
    threads: 8,
    tests: &[
        "routes::",
        "repeats::",
        "kill::",
        "suspension::",
        "blocked::",
        "doctor::",
        "programs::",
        "run::",
        "patterns::",
    ],
    full_only: &["programs::", "run::", "repeats::", "patterns::"],
    // On one emulated processor they would starve the tests beside them, or be starved and so pass for working.
    skips: &["_computes", "a_flood_", "_through_mv_"],
};

const LINUX_5_10: Guest = Guest {
    name: "5.10",
    kernel: KernelPackage { suite: "bullseye-security", name: "linux-image-amd64" },
    backend: None,
    tests: &[
        "routes::",
        "repeats::",
        "patterns::",
        "kill::",
        "suspension::",
        "blocked::",
        "doctor::",
        "programs::",
        "run::",
        "guest::old_kernel::",
    ],
    full_only: &["programs::", "run::", "patterns::"],
    ..LINUX_6_1
};

pub const LINUX_6_12: Guest = Guest {
    name: "6.12",
    kernel: KernelPackage { suite: "bookworm-security", name: "linux-image-6.12-amd64" },
    ..LINUX_6_1
};

/// Under emulation this kernel is the slowest, and with more tests at once the real programs starve as they start.
const LINUX_7_3: Guest = Guest {
    name: "7.3",
    kernel: KernelPackage { suite: "trixie-backports", name: "linux-image-amd64" },
    threads: 6,
    skips: &["_computes", "a_flood_", "patterns::", "repeats::", "run::part_of_a_job"],
    ..LINUX_6_1
};

/// This kernel skips a probe while a preempted task is inside it. On one processor, jobs that write side by side cause
/// that all the time, and the daemon then rightly kills none of them.
const TEXT_7_3: Guest = Guest {
    name: "text-7.3",
    threads: 1,
    tests: &["patterns::", "repeats::", "run::part_of_a_job"],
    skips: LINUX_6_1.skips,
    ..LINUX_7_3
};

/// With more tests at once, waiting for the one processor would count as work.
const WAITS_5_10: Guest = Guest {
    name: "waits-5.10",
    threads: 2,
    tests: &[
        "waiting::short_",
        "waiting::own_short_",
        "waiting::an_flock",
        "_through_mv_",
        "waiting::a_",
        "waiting::an_ofd",
        "chains::status_",
        "chains::a_worker",
    ],
    full_only: &["waiting::a_", "waiting::an_ofd", "chains::status_", "chains::a_worker"],
    skips: &[],
    ..LINUX_5_10
};

/// Its root has only busybox, so it runs the tests that need no other program.
const ARM64: Guest = Guest {
    name: "arm64",
    processor: Processor::Arm64,
    kernel: KernelPackage { suite: "bookworm-security", name: "linux-image-6.12-arm64" },
    root: Root::Busybox,
    tests: &["routes::"],
    skips: &["with_tools"],
    ..LINUX_6_1
};

const NFS: Guest = Guest {
    name: "nfs",
    modules: &["nfsd", "nfsv3", "nfsv4", "sch_netem"],
    root: Root::Host(&["nfs-kernel-server", "nfs-common", "rpcbind", "sqlite3", "iproute2"]),
    threads: 1,
    tests: &["guest::nfs::"],
    full_only: &["full_"],
    ..LINUX_6_1
};

const RDMA: Guest = Guest {
    name: "rdma",
    modules: &["rdma_rxe", "crc32_generic", "dummy"],
    root: Root::Host(&["ibverbs-providers", "libibverbs-dev"]),
    threads: 1,
    tests: &["guest::rdma::"],
    ..LINUX_6_1
};

const SLURM_V1: Guest = Guest {
    name: "slurm-v1",
    root: Root::Host(&["iproute2", "munge", "slurm-client", "slurmctld", "slurmd"]),
    cgroups: "v1",
    slurm: Some("22.05"),
    slowdown: 4,
    threads: 6,
    tests: &["guest::slurm::one_node::"],
    full_only: &[
        "grace",
        "a_pause_or",
        "a_steps_longer",
        "the_library",
        "a_step_on_both",
        "does_not_inherit",
        "steps_come_and_go",
        "silent_ranks",
        "suspend_and_scancel",
        "full_",
    ],
    ..LINUX_6_1
};

/// Runs without `PrologFlags`, as Slurm does by default. The other two have `Alloc,Contain`.
const SLURM_24_11: Guest = Guest {
    name: "slurm-24.11",
    root: Root::Suite(
        "trixie",
        "procps iproute2 munge slurmctld slurmd slurm-client gcc libc6-dev libopenmpi-dev slurmdbd mariadb-server slurm-wlm-mysql-plugin",
    ),
    cgroups: "v2",
    slurm: Some("24.11"),
    tests: &["guest::slurm::"],
    skips: &["::administration::"],
    ..SLURM_V1
};

/// The only one that starts slurmdbd.
const SLURM_ADMIN: Guest =
    Guest { name: "slurm-admin", threads: 1, tests: &["guest::slurm::administration::"], skips: &[], ..SLURM_24_11 };

/// It has no Open MPI, which would nearly double the size of its root.
const SLURM_26_05: Guest = Guest {
    name: "slurm-26.05",
    root: Root::Suite("sid", "procps iproute2 munge slurmctld slurmd slurm-client gcc libc6-dev"),
    slurm: Some("26.05"),
    skips: &["_mpi_", "::administration::"],
    ..SLURM_24_11
};

const SYSTEMD: Guest = Guest {
    name: "systemd",
    root: Root::Host(&["systemd"]),
    cgroups: "systemd",
    threads: 1,
    tests: &["guest::package::"],
    ..LINUX_6_1
};

const KUBERNETES: Guest = Guest {
    name: "kubernetes",
    root: Root::Host(&["containerd", "runc", "containernetworking-plugins", "curl", "openssl", "systemd"]),
    modules: &["veth"],
    cgroups: "systemd",
    slowdown: 15,
    threads: 1,
    tests: &["guest::kubernetes::"],
    qemu_flags: &["-cpu", "Westmere"],
    ..LINUX_6_1
};

/// They start in this order, slowest first, so that the whole run ends sooner.
pub static GUESTS: [Guest; 23] = [
    KUBERNETES.only_in_full(),
    SLURM_24_11,
    SLURM_26_05.only_in_full(),
    TEXT_7_3.only_in_full(),
    NFS,
    SLURM_ADMIN.only_in_full(),
    SLURM_V1.only_in_full(),
    LINUX_5_10,
    LINUX_7_3,
    LINUX_6_12.only_in_full(),
    LINUX_6_1.only_in_full(),
    Guest { name: "v1", cgroups: "v1", backend: Some("syscall"), ..LINUX_6_1 }.only_in_full(),
    SYSTEMD.only_in_full(),
    RDMA,
    // The inspector's view of another process differs with the kernel.
    Guest {
        name: "loops-5.10",
        threads: 1,
        tests: &["loops::python_", "loops::a_native_", "loops::work_in_registers"],
        full_only: &["loops::a_native_", "loops::work_in_registers"],
        ..LINUX_5_10
    },
    WAITS_5_10,
    // Linux 5.10 attaches an fexit program only once, and so never rests.
    Guest { name: "rests", tests: &["resting::"], full_only: &["resting::the_hooks_"], skips: &[], ..LINUX_6_12 },
    Guest { name: "waits-7.3", kernel: LINUX_7_3.kernel, ..WAITS_5_10 }.only_in_full(),
    Guest {
        name: "alone-6.1",
        threads: 1,
        tests: &["guest::blind::", "guest::memory::", "guest::stacks::", "a_flood_"],
        skips: &[],
        ..LINUX_6_1
    }
    .only_in_full(),
    // Not the flood: this kernel then skips probes, and the hung job beside it is only reported.
    // Nor the tests of GPUs and trickles: on one emulated processor, their loops that poll count as work.
    Guest {
        name: "busy-7.3",
        threads: 1,
        tests: &["_computes", "guest::skipped_probes::"],
        skips: &["gpus::", "idle::"],
        ..LINUX_7_3
    }
    .only_in_full(),
    Guest { name: "alone", threads: 1, tests: &["guest::alone::"], ..LINUX_6_12 }.only_in_full(),
    ARM64.only_in_full(),
    Guest { name: "arm64-syscall", backend: Some("syscall"), ..ARM64 }.only_in_full(),
];
