//! Requests in a Slurm job's comment, as people mistype them.

use iostall_tests::*;

use crate::slurm_hooks::hook;

#[test]
fn a_request_is_understood_or_refused_and_never_half_read() {
    // The folder has none of Slurm's commands, so nothing is sent anywhere.
    let commands = Scratch::default();
    let node = Node::with(&format!("[slurm]\nbin-dir = '{}'", commands.path().display()));
    let cases = [
        ("iostall=timeout=10m", Ok(600.0)),
        ("iostall timeout=10m", Ok(600.0)),
        (r#"{"iostall":"timeout=10m"}"#, Ok(600.0)),
        ("iostall:timeout=2-12 account=x", Ok(216_000.0)),
        ("iostall:timeout=3-0:00", Ok(259_200.0)),
        ("iostall:timeout=1m onstall=report", Err("did you mean on-stall?")),
        ("iostall:timeout=1m start-up=2h", Err("did you mean startup?")),
        ("iostall=1", Err("write it like iostall:timeout=10m")),
    ];
    for (id, (comment, expected)) in (1..).zip(cases) {
        hook(&node, "prolog", id, &[("SLURM_JOB_COMMENT", comment)]);
        if let Err(cure) = expected {
            wait_until(cure, || node.log().contains(cure));
        }
        assert_eq!(node.status(&id.to_string())["timeout_seconds"].as_f64(), expected.ok(), "{comment}");
    }
}
