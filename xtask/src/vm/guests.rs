//! The guests, and each one's share of the tests. Emulation is slow, so no guest runs everything by default.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Processor {
    X86,
    Arm64,
}

impl Processor {
    pub fn debian_name(self) -> &'static str {
        if self == Self::X86 { "amd64" } else { "arm64" }
    }

    pub fn qemu_package(self) -> &'static str {
        if self == Self::X86 { "qemu-system-x86" } else { "qemu-system-arm" }
    }

    /// The program, its flags for the machine, and the console.
    pub fn qemu(self) -> (&'static str, &'static [&'static str], &'static str) {
        match self {
            Self::X86 => ("qemu-system-x86_64", &["-cpu", "qemu64"], "ttyS0"),
            Self::Arm64 => ("qemu-system-aarch64", &["-machine", "virt", "-cpu", "cortex-a72"], "ttyAMA0"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Guest {
    pub name: &'static str,
    pub processor: Processor,
    /// Debian's meta-package.
    pub kernel: &'static str,
    /// `v2`, `v1`, or `systemd` to boot that.
    pub cgroups: &'static str,
    pub backend: &'static str,
    /// The tests' times are multiplied by this.
    pub slowdown: u32,
    pub threads: u32,
    pub tests: &'static [&'static str],
    /// Those of them that run only with `--full`. If that is all, the guest boots only then.
    pub full_only: &'static [&'static str],
    pub skips: &'static [&'static str],
}

impl Guest {
    pub fn is_full_only(&self) -> bool {
        self.full_only == self.tests
    }
}

const LINUX_6_1: Guest = Guest {
    name: "6.1",
    processor: Processor::X86,
    kernel: "linux-image-amd64",
    cgroups: "v2",
    backend: "vfs",
    slowdown: 3,
    threads: 16,
    tests: &["routes::", "kill::", "suspension::", "blocked::", "doctor::", "programs::", "run::"],
    full_only: &["programs::", "run::"],
    skips: &[],
};

pub const LINUX_6_12: Guest = Guest { name: "6.12", kernel: "linux-image-6.12-amd64", ..LINUX_6_1 };

/// Its root has only busybox, so it runs the tests that need no other program.
const ARM64: Guest = Guest {
    name: "arm64",
    processor: Processor::Arm64,
    kernel: "linux-image-6.12-arm64",
    tests: &["routes::"],
    skips: &["with_tools"],
    ..LINUX_6_1
};

const SLURM: Guest = Guest {
    name: "slurm",
    slowdown: 4,
    threads: 6,
    tests: &["guest::slurm::"],
    full_only: &["grace", "a_pause_or", "a_steps_longer", "the_library", "a_step_on_both", "does_not_inherit"],
    ..LINUX_6_1
};
const TWO_NODES: &[&str] = &["guest::slurm::two_nodes::"];

/// The one that takes longest starts first.
pub const GUESTS: [Guest; 10] = [
    SLURM,
    Guest { name: "slurm-contain", tests: TWO_NODES, full_only: TWO_NODES, ..SLURM },
    Guest { name: "slurm-v1", cgroups: "v1", tests: &["guest::slurm::one_node::"], ..SLURM },
    LINUX_6_12,
    Guest { name: "systemd", cgroups: "systemd", threads: 1, tests: &["guest::package::"], ..LINUX_6_12 },
    LINUX_6_1,
    Guest { name: "v1", cgroups: "v1", backend: "syscall", ..LINUX_6_1 },
    Guest { name: "alone", threads: 1, tests: &["guest::alone::"], ..LINUX_6_12 },
    ARM64,
    Guest { name: "arm64-syscall", backend: "syscall", full_only: ARM64.tests, ..ARM64 },
];
