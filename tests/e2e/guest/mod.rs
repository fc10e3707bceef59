//! Tests that change the whole machine, and so run only in a guest that is thrown away after them.

/// Declares a test that is skipped, with this reason, outside `cargo xtask vm`.
macro_rules! guest_tests {
    ($($(#[$attribute:meta])* fn $name:ident() $body:block)+) => {
        $(#[test]
        #[ignore = "runs in a guest, through cargo xtask vm"]
        $(#[$attribute])*
        fn $name() {
            assert!(std::env::var_os("IOSTALL_TEST_GUEST").is_some(), "this test must run in a guest");
            $body
        })+
    };
}

mod alone;
mod blind;
mod kubernetes;
mod memory;
mod nfs;
mod old_kernel;
mod package;
mod rdma;
mod skipped_probes;
mod slurm;
mod stacks;

/// Runs a script as root, and returns what it printed.
#[track_caller]
fn shell(script: &str) -> String {
    iostall_tests::finish(std::process::Command::new("sh").args(["-ec", script])).ok()
}
