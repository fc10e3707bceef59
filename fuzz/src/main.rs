//! One program for all targets, so that it is linked once. `IOSTALL_FUZZ_TARGET` chooses among them.

#![no_main]

use std::collections::BTreeSet;
use std::sync::LazyLock;

use detector_client::duration;
use detector_client::policy::{Policy, Settings};
use iostall::fuzz::{Asked, Files, hostlist, mask, request_in, unwind_damaged_tables};
use libfuzzer_sys::arbitrary::{Arbitrary, Unstructured};

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("IOSTALL_FUZZ_TARGET").as_deref() {
    Ok("policy") => |bytes| policy(&String::from_utf8_lossy(bytes)),
    Ok("duration") => |bytes| duration(&String::from_utf8_lossy(bytes)),
    Ok("host-list") => |bytes| host_list(&String::from_utf8_lossy(bytes)),
    Ok("io-watchdog") => |bytes| io_watchdog(&String::from_utf8_lossy(bytes)),
    Ok("line") => line,
    Ok("unwinder") => unwinder,
    other => panic!("IOSTALL_FUZZ_TARGET names no target: {other:?}"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));

fn policy(text: &str) {
    check_settings(text);
    if let Asked::Policy(request) = request_in(text) {
        check_settings(&request);
    }
}

/// A policy that was accepted is stored, and must be the same when a restarted daemon reads it.
fn check_settings(text: &str) {
    let settings = match Settings::parse(text) {
        Ok(settings) => settings,
        Err(refusal) => return assert_is_safe_to_print(&refusal.to_string()),
    };
    let stored = serde_json::to_string(&settings).expect("settings are plain text");
    let read = Settings::deserialize_lenient(&mut serde_json::Deserializer::from_str(&stored));
    assert_eq!(read.expect("it was accepted before"), settings);
    assert!(!Policy::default().with(&settings).timeout.is_zero());
}

fn duration(text: &str) {
    match duration::parse(text) {
        Ok(parsed) => {
            let shown = duration::parse(&duration::format(parsed)).expect("what is shown can be typed");
            assert!(shown <= parsed && parsed <= duration::LONGEST);
        }
        Err(refusal) => assert_is_safe_to_print(&refusal.to_string()),
    }
}

fn host_list(text: &str) {
    match hostlist::expand(text) {
        Ok(names) => {
            let compressed = hostlist::compress(names.iter().map(String::as_str));
            let again = hostlist::expand(&compressed).expect("what is shown can be typed");
            assert_eq!(BTreeSet::from_iter(again), BTreeSet::from_iter(names));
        }
        Err(refusal) => assert_is_safe_to_print(&refusal.to_string()),
    }
}

fn io_watchdog(text: &str) {
    match Files::parse_users(text) {
        Ok(files) => assert!(files.section_for(b"/bin/solver").timeout.is_none_or(|timeout| !timeout.is_zero())),
        Err(refusal) => assert_is_safe_to_print(&format!("{refusal:#}")),
    }
}

fn line(bytes: &[u8]) {
    let line = mask::strip_escapes(bytes);
    for is_redrawn in [false, true] {
        let (masked, figures) = mask::mask_figures(&line, is_redrawn);
        assert!(masked.len() <= line.len());
        assert!(figures.iter().all(|figure| !figure.value.is_nan()), "{figures:?}");
    }
    let kept = [mask::other_days(&line, jiff::civil::date(2026, 3, 1)), mask::measurements(&line)].concat();
    assert!(kept.iter().all(|part| !part.is_empty()));
}

fn unwinder(bytes: &[u8]) {
    let Ok((registers, stack, damage)) = Arbitrary::arbitrary_take_rest(Unstructured::new(bytes)) else { return };
    assert!(unwind_damaged_tables(registers, stack, damage) <= 2 * 256, "the depth is bounded");
}

/// An error quotes its user's text, and reaches a terminal or a log.
fn assert_is_safe_to_print(message: &str) {
    assert!(!message.contains(char::is_control), "{message:?}");
}
