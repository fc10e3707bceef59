use std::ops::Range;
use std::time::Duration;

use super::history::{History, Interval};
use super::nvml::{Answer, Samples, Snapshot};
use super::owners::{Owner, are_clients, owner};
use super::*;
use Collective::{Absent, Live, Polled};

const IDLE: (u32, u32) = (0, 0);
const WORKING: (u32, u32) = (90, 40);
const WAITING: (u32, u32) = (100, 0);

/// The index is 10 above the minor number.
fn figures(minor: u32, (used, traffic): (u32, u32)) -> Gpu {
    Gpu { index: minor + 10, use_percent: Some(used), memory_traffic_percent: Some(traffic), power_watts: None }
}

fn interval(minor: u32, load: (u32, u32)) -> Interval {
    let gpu = figures(minor, load);
    Interval {
        minor,
        gpu,
        lowest_use_percent: Some(load.0),
        has_other_work: false,
        has_counters: true,
        has_pcie_traffic: false,
        power_share: None,
        pids_before: Vec::new(),
        pids: Vec::new(),
        problem: None,
        has_gap: false,
    }
}

fn paths(names: &str) -> BTreeSet<PathBuf> {
    names.split(' ').map(|name| Path::new("/dev").join(name)).collect()
}

fn conclusion(held: &str, period: &Period, coverage: &Reading<Coverage>, collective: Collective) -> Reading<Work> {
    let mut findings = Findings::default();
    findings.add_nvidia(&paths(held), period, coverage);
    findings.add_unreadable(&paths(held));
    findings.conclude(|| collective).work
}

fn work(held: &str, intervals: &[Interval], owner: Owner, collective: Collective) -> Option<Work> {
    let mut period = Period::default();
    for interval in intervals {
        period.add(interval, owner);
    }
    let coverage = Coverage { minors: intervals.iter().map(|interval| interval.minor).collect(), lost: 0 };
    conclusion(held, &period, &Reading::Known(coverage), collective).known().copied()
}

/// Whether a job without collectives is working.
fn judged(held: &str, intervals: &[Interval], owner: Owner) -> Option<bool> {
    work(held, intervals, owner, Absent).map(|work| work == Work::Computing)
}

/// The minor numbers count up from 0.
fn node(gpus: &[(u32, u32)]) -> Vec<Interval> {
    (0..).zip(gpus).map(|(minor, &load)| interval(minor, load)).collect()
}

/// A GPU that is idle now, with a sample for each of these seconds. Only that of second 20 shows work.
fn snapshot(seconds: Range<u64>) -> Snapshot {
    let sample = |second| (second * 1_000_000, if second == 20 { 50 } else { 0 });
    let samples: Samples = seconds.map(sample).collect();
    Snapshot {
        gpu: figures(0, IDLE),
        minor: 0,
        pids: Vec::new(),
        problem: None,
        use_samples: samples.clone(),
        memory_traffic_samples: samples,
        link_kibibytes: None,
        pcie_kilobytes_per_second: None,
        counters: None,
        power_share: None,
    }
}

fn after(history: &mut History, seconds: Range<u64>) -> Option<bool> {
    judged("nvidia0", &[history.advance(snapshot(seconds), Duration::from_secs(1))], Owner::Job)
}

#[test]
fn a_job_without_an_accelerator_is_not_working_on_one() {
    let devices = paths("null pts/0 infiniband/uverbs0 nvme0n1 shm/nvidia0");
    let mut gpus = Gpus::start(None, &devices);
    let found = gpus.since_last(None, &devices, || Absent);
    assert_eq!((found.work, found.gpus), (Reading::Known(Work::Asleep), Vec::new()));
    assert!(gpus.subscription.is_none());
}

#[test]
fn work_on_any_held_gpu_wins_and_then_doubt() {
    let node = node(&[IDLE, WORKING, WAITING]);
    for (held, expected) in [
        ("nvidiactl nvidia-uvm", Some(false)),
        ("nvidia0", Some(false)),
        ("nvidia1", Some(true)),
        ("nvidia2", None),
        ("nvidia3", None),
        ("nvidia0 nvidia2", None),
        ("nvidia0 dri/renderD128", None),
        ("kfd nvidia0 nvidia1 nvidia2 nvidia3", Some(true)),
    ] {
        assert_eq!(judged(held, &node, Owner::Unclear), expected, "{held}");
    }
}

#[test]
fn an_accelerator_that_cannot_be_read_is_unknown_until_a_period_after_it_is_closed() {
    for name in ["kfd", "dri/renderD999", "accel0", "accel/accel0", "hl0", "neuron3", "vfio/12"] {
        let mut gpus = Gpus::start(None, &paths("null"));
        for held in [name, name, "null"] {
            assert!(gpus.since_last(None, &paths(held), || Absent).work.why_unknown().unwrap().contains(name));
        }
        assert_eq!(gpus.since_last(None, &paths("null"), || Absent).work, Reading::Known(Work::Asleep));
    }
}

#[test]
fn an_idle_gpu_that_was_not_read_at_the_end_of_the_period_is_unknown() {
    let mut period = Period::default();
    period.add(&interval(0, IDLE), Owner::Job);
    let why = |coverage| conclusion("nvidiactl", &period, &coverage, Absent);
    assert_eq!(why(Reading::Unknown("NVML crashed".to_owned())).why_unknown(), Some("NVML crashed"));
    assert_eq!(why(Reading::Known(Coverage::NONE)).why_unknown(), Some("NVML cannot read /dev/nvidia0"));
}

#[test]
fn work_or_a_gap_at_any_time_holds_for_the_whole_period() {
    let gap = Interval { has_gap: true, ..interval(0, IDLE) };
    for (middle, expected) in [(interval(0, IDLE), Some(false)), (interval(0, WORKING), Some(true)), (gap, None)] {
        assert_eq!(judged("nvidia0", &[interval(0, IDLE), middle, interval(0, IDLE)], Owner::Job), expected);
    }
}

#[test]
fn only_a_steady_cool_kernel_beside_a_live_collective_is_spinning() {
    let waiting = || interval(0, WAITING);
    let cases = [
        ("a hung collective", waiting(), Live, Some(Work::Spinning)),
        ("no collective", waiting(), Absent, None),
        ("no counters", Interval { has_counters: false, ..waiting() }, Live, None),
        (
            "no counters, but a proxy that polls",
            Interval { has_counters: false, ..waiting() },
            Polled(1),
            Some(Work::Spinning),
        ),
        ("short kernels", Interval { lowest_use_percent: Some(60), ..waiting() }, Live, None),
        ("much power", Interval { power_share: Some(0.8), ..waiting() }, Live, None),
        ("a gap", Interval { has_gap: true, ..waiting() }, Live, None),
        ("arithmetic or link traffic", Interval { has_other_work: true, ..waiting() }, Live, Some(Work::Computing)),
        ("a burst", interval(0, WORKING), Live, Some(Work::Computing)),
    ];
    for (name, middle, collective, expected) in cases {
        assert_eq!(work("nvidia0", &[waiting(), middle, waiting()], Owner::Job, collective), expected, "{name}");
    }
}

#[test]
fn each_busy_gpu_without_counters_takes_a_polling_proxy_of_its_own() {
    let both = [0, 1].map(|minor| Interval { has_counters: false, ..interval(minor, WAITING) });
    let found = [1, 2].map(|proxies| work("nvidia0 nvidia1", &both, Owner::Job, Polled(proxies)));
    assert_eq!(found, [None, Some(Work::Spinning)]);
}

#[test]
fn a_lost_gpu_accounts_for_only_one_that_cannot_be_read() {
    let one_lost = Reading::Known(Coverage { lost: 1, ..Coverage::NONE });
    let found = ["nvidia0", "nvidia0 nvidia1"].map(|held| conclusion(held, &Period::default(), &one_lost, Absent));
    assert_eq!(found.map(|it| it.known().copied()), [Some(Work::Asleep), None]);
}

#[test]
fn traffic_on_a_link_between_two_readings_is_work() {
    let mut history = History::default();
    let after = |kibibytes| {
        let snapshot = Snapshot { link_kibibytes: Some(kibibytes), ..snapshot(100..112) };
        judged("nvidia0", &[history.advance(snapshot, Duration::ZERO)], Owner::Job)
    };
    assert_eq!([5, 5, 6].map(after), [Some(false), Some(false), Some(true)]);
}

#[test]
fn each_sample_counts_once() {
    let mut history = History::default();
    assert_eq!(after(&mut history, 3..15), Some(false));
    assert_eq!(after(&mut history, 12..24), Some(true));
    assert_eq!(after(&mut history, 15..27), Some(false));
    // This driver takes no samples of an idle GPU.
    assert_eq!(after(&mut history, 15..27), Some(false));
}

#[test]
fn dropped_samples_a_clock_set_back_and_an_empty_buffer_are_unknown() {
    let mut history = History::default();
    assert_eq!(after(&mut history, 100..112), Some(false));
    assert_eq!(after(&mut history, 113..125), None);
    assert_eq!(after(&mut history, 116..128), Some(false));
    assert_eq!(after(&mut history, 50..62), None);
    assert_eq!(after(&mut history, 0..0), None);
    assert_eq!(after(&mut history, 56..68), Some(false));
}

#[test]
fn a_first_reading_that_comes_too_late_has_a_gap() {
    let has_gap = |seconds| History::default().advance(snapshot(100..112), Duration::from_secs(seconds)).has_gap;
    assert_eq!([has_gap(5), has_gap(30)], [false, true]);
}

#[test]
fn the_owner_of_the_work_counts_for_more_than_the_open_device() {
    assert_eq!(judged("nvidia0 nvidia1", &node(&[WORKING, WAITING]), Owner::Others), Some(false));
    assert_eq!(judged("nvidiactl", &node(&[WORKING]), Owner::Job), Some(true));
}

#[test]
fn the_job_owns_the_interval_in_which_its_process_leaves_a_shared_gpu() {
    let mut history = History::default();
    let mut next = |pids: &[u32], seconds| {
        let interval = history.advance(Snapshot { pids: pids.to_vec(), ..snapshot(seconds) }, Duration::ZERO);
        owner(&interval, &[8], true)
    };
    assert_eq!(next(&[7, 8], 0..12), Owner::Job);
    assert_eq!(next(&[7], 3..15), Owner::Job);
    assert_eq!(next(&[7], 6..18), Owner::Others);
    // The job may have come and gone in the gap.
    assert_eq!(next(&[7], 60..72), Owner::Unclear);
}

#[test]
fn a_process_that_is_gone_or_holds_no_gpu_leaves_the_owner_unclear() {
    for pids in [&[][..], &[u32::MAX], &[std::process::id()]] {
        assert_eq!(owner(&interval(0, WORKING), &[8], are_clients(pids)), Owner::Unclear);
    }
}

/// What a real H100 said under a load of `tests/gpu/loads.py`. The first reading's samples are from before the load.
fn recorded(load: &str, has_counters: bool) -> Vec<Interval> {
    let path = format!("{}/../tests/fixtures/h100/{load}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let mut history = History::default();
    let advance = |line| {
        let snapshot = serde_json::from_str::<Answer>(line).unwrap().unwrap().gpus.remove(0);
        history.advance(Snapshot { counters: snapshot.counters.filter(|_| has_counters), ..snapshot }, Duration::ZERO)
    };
    std::fs::read_to_string(path).unwrap().lines().map(advance).skip(1).collect()
}

#[test]
fn recordings_of_an_h100_are_judged_right_and_without_its_counters_never_wrongly_hung() {
    use Work::{Asleep, Computing, Spinning};
    let cases = [
        ("heavy", Some(Computing), Some(Computing)),
        ("small-model", Some(Computing), Some(Computing)),
        ("long-bursts", Some(Computing), Some(Computing)),
        ("short-bursts", None, None),
        ("copies", Some(Computing), Some(Computing)),
        ("graph-of-small-kernels", Some(Computing), None),
        ("one-thread-integrates", Some(Computing), None),
        ("one-thread-searches", Some(Computing), None),
        ("all-blocks-search", Some(Computing), None),
        ("working-collective", Some(Computing), None),
        ("idle", Some(Asleep), Some(Asleep)),
        ("rare-small-kernels", Some(Asleep), Some(Asleep)),
        ("waiting-kernel", Some(Spinning), None),
        ("hung-large-collective", Some(Spinning), None),
        ("hung-small-collective", Some(Spinning), None),
    ];
    for (load, with_counters, without) in cases {
        let found = [true, false].map(|has_counters| work("nvidia0", &recorded(load, has_counters), Owner::Job, Live));
        assert_eq!(found, [with_counters, without], "{load}");
    }
    for load in ["hung-large-collective", "hung-small-collective"] {
        assert_eq!(work("nvidia0", &recorded(load, false), Owner::Job, Polled(1)), Some(Spinning), "{load}");
    }
}
