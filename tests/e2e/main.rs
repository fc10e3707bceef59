//! End-to-end tests of the real binaries on a real kernel. They need root: run them with `cargo xtask test`.

mod actions;
mod bad_input;
mod blocked;
mod comments;
mod doctor;
mod faults;
mod first_signal;
mod guest;
mod io_watchdog;
mod kill;
mod leftovers;
mod library;
mod many_reports;
mod monitoring;
mod programs;
mod registry;
mod resting;
mod routes;
mod run;
mod slurm_hooks;
mod steering;
mod suspension;
mod verdicts;
