use super::violations;

fn check(files: &[(&str, &str)]) -> String {
    let read = |wanted: &str| files.iter().find(|(file, _)| *file == wanted).map(|(_, text)| (*text).to_owned());
    violations(&read).unwrap().join("\n")
}

/// `a` imports `b`, so any import of `a` in `b` closes a cycle.
fn with_sibling(b: &str) -> String {
    check(&[
        ("lib.rs", "mod dir;"),
        ("dir/mod.rs", "mod a; mod b; pub use a::Public; use self::a::Private as Alias; pub use a::*; struct Own;"),
        ("dir/a.rs", "use super::b::B; pub struct Public; pub struct Private; pub struct Globbed; pub fn f() {}"),
        ("dir/b.rs", b),
    ])
}

#[test]
fn a_cycle_is_found_however_the_import_is_written() {
    for b in [
        "use super::a::Public;",
        "use crate::dir::{a::{self}};",
        "use super::a::*;",
        "use super::Public;",
        "use super::Alias as Again;",
        "use super::Globbed;",
        "use super::*; fn f(_: Public) {}",
        "fn f() { use super::a::f; }",
        "fn f(_: Vec<crate::dir::Public>) {}",
        "fn f() { assert!(matches!(x, Some(y) if g(z: super::a::f()))); }",
        "mod inner { fn f() { super::super::a::f() } }",
        "#[cfg(not(test))] use super::Public;",
    ] {
        let found = with_sibling(b);
        assert!(found.starts_with("cycle: dir::a -> dir::b -> dir::a\n"), "{b}: {found}");
        assert!(found.contains("dir/a.rs:1 (super::b::B)") && found.contains("dir/b.rs:1"), "{b}: {found}");
    }
}

#[test]
fn the_parents_own_items_tests_and_variables_make_no_cycle() {
    for b in [
        "use super::Own;",
        "use super::*; fn f(a: Own) -> Own { a }",
        "#[cfg(test)] mod tests { use crate::dir::a::Public; }",
        "#[cfg(test)] mod tests;",
        "#[cfg(test)] use super::Public;",
        "use anyhow::anyhow; pub(in crate::dir) fn f() { anyhow!(\"super::a::f\") }",
    ] {
        assert_eq!(with_sibling(b), "", "{b}");
    }
}

#[test]
fn a_long_cycle_through_nested_modules_is_printed_once() {
    let found = check(&[
        ("lib.rs", "mod a; mod b; mod c;"),
        ("a/mod.rs", "mod deep;"),
        ("a/deep.rs", "use crate::b::B;"),
        ("b.rs", "use crate::c::C;"),
        ("c.rs", "\nuse crate::a::A;"),
    ]);
    let steps = "a/deep.rs:1 (crate::b::B)\n    b.rs:1 (crate::c::C)\n    c.rs:2 (crate::a::A)";
    assert_eq!(found, format!("cycle: a -> b -> c -> a\n    {steps}"));
}

#[test]
fn imports_between_layers_go_only_downward() {
    let import = |from: &str, to: &str| {
        let library = format!("mod {from}; mod {to} {{ pub struct X; }} pub mod exports {{ pub use crate::{to}::X; }}");
        check(&[("lib.rs", &library), (&format!("{from}.rs"), &format!("use crate::{to}::X;"))])
    };
    for middle in ["evidence", "cluster"] {
        let layers = ["cli", "compat", "run", "daemon", "scheduler", middle, "os", "core"];
        for (index, upper) in layers.iter().enumerate() {
            for lower in &layers[index + 1..] {
                assert_eq!(import(upper, lower), "");
                assert!(import(lower, upper).contains(&format!("`{lower}` may not import `{upper}`")));
            }
        }
    }
    assert_eq!(import("probe", "os"), "");
}

#[test]
fn the_core_does_no_io_and_reads_no_clock() {
    let core = |text| check(&[("lib.rs", "mod core; struct Top;"), ("core/mod.rs", "mod a;"), ("core/a.rs", text)]);
    for (text, what) in [
        ("use std::{fmt, fs::File};", "`std::fs`"),
        ("fn f() -> ::std::io::Result<()> {}", "`std::io`"),
        ("use std::net as n;", "`std::net`"),
        ("fn f() { format!(\"{}\", std::process::id()); }", "`std::process`"),
        ("use std::thread::*;", "`std::thread`"),
        ("use std::env;", "`std::env`"),
        ("use std::time; fn f() { time::Instant::now(); }", "`Instant`"),
        ("use std::time::*; struct S(SystemTime);", "`SystemTime`"),
        ("use tokio::sync::oneshot;", "`tokio`"),
        ("fn f() { tracing::info!(\"\"); }", "`tracing`"),
        ("use crate::Top;", "lib.rs"),
    ] {
        assert!(core(text).starts_with("core/a.rs:1") && core(text).contains(what), "{text}: {}", core(text));
    }
    assert_eq!(core("use std::{fmt, time::Duration}; fn f(io: u8) {} #[cfg(test)] mod t { use std::fs; }"), "");
}

#[test]
fn only_the_wiring_and_the_command_line_name_slurm() {
    let with = |file: &str, text: &str| {
        check(&[
            (file, text),
            ("lib.rs", "mod cli; mod daemon; mod scheduler;"),
            ("cli/mod.rs", "use crate::scheduler::slurm::Job;"),
            ("daemon.rs", ""),
            ("scheduler/mod.rs", "pub mod slurm; mod standalone; mod wiring; pub use slurm::Job as AnyJob;"),
            ("scheduler/slurm/mod.rs", "mod job; pub use job::Job;"),
            ("scheduler/slurm/job.rs", "use super::*; pub struct Job;"),
            ("scheduler/standalone.rs", ""),
            ("scheduler/wiring.rs", "use super::slurm::Job;"),
        ])
    };
    assert_eq!(with("daemon.rs", "use crate::scheduler::AnyJob;"), "");
    for (file, text) in [
        ("daemon.rs", "use crate::scheduler::slurm::Job;"),
        ("daemon.rs", "use crate::scheduler; fn f(_: scheduler::slurm::Job) {}"),
        ("scheduler/standalone.rs", "use super::slurm as other;"),
    ] {
        let found = with(file, text);
        assert!(found.starts_with(file) && found.ends_with("may refer to `slurm`"), "{text}: {found}");
    }
}

#[test]
fn a_file_that_cannot_be_read_or_parsed_is_an_error() {
    let error = |text: &str| violations(&|file| (file == "lib.rs").then(|| text.to_owned())).unwrap_err().to_string();
    assert_eq!(error("mod gone;"), "cannot read gone.rs or gone/mod.rs");
    assert!(error("\nfn 1() {}").starts_with("lib.rs:2: "));
}
