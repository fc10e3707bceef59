//! `cargo xtask real-work`: installs the projects whose tests and examples it runs, and starts them.

use anyhow::Result;

use crate::shell::{Run, as_root, target_dir};
use crate::{frameworks, packages, programs};

const FROM_DEBIAN: [&str; 15] = [
    "bc",
    "bison",
    "flex",
    "gfortran",
    "iproute2",
    "lammps",
    "lammps-data",
    "lammps-examples",
    "libelf-dev",
    "libpython3.11-testsuite",
    "libssl-dev",
    "linux-source-6.1",
    "make",
    "r-recommended",
    "xz-utils",
];
const FROM_PYPI: [&str; 8] = ["hypothesis", "joblib", "meson", "networkx", "ninja", "pytest", "scikit-learn", "scipy"];

pub fn run(flags: &[String]) -> Result<()> {
    packages::install(&FROM_DEBIAN)?;
    let (environment, logs) = (frameworks::install(FROM_PYPI.into_iter())?, target_dir().join("real-work"));
    std::fs::create_dir_all(&logs)?;
    eprintln!("each job's output and events go to {}", logs.display());
    let mut command = as_root(programs::for_measuring()?.join("real-work"));
    command.arg("--environment").arg(environment).arg("--logs").arg(logs).args(flags).run()
}
