use super::owners::{Owner, owner};
use super::*;

const IDLE: (u32, u32) = (0, 0);
const WORKING: (u32, u32) = (90, 40);
const WAITING: (u32, u32) = (100, 0);

/// The minor numbers count up from 0, and the indexes from 10.
fn node(gpus: &[(u32, u32)]) -> Reading<Vec<GpuReading>> {
    let reading = |(minor, &(used, traffic))| GpuReading {
        gpu: Gpu {
            index: minor + 10,
            use_percent: Some(used),
            memory_traffic_percent: Some(traffic),
            power_watts: None,
        },
        minor,
        pids: None,
        problem: None,
    };
    Reading::Known((0..).zip(gpus).map(reading).collect())
}

fn paths(names: &str) -> BTreeSet<PathBuf> {
    names.split(' ').map(|name| Path::new("/dev").join(name)).collect()
}

fn answer(held: &str, readings: &Reading<Vec<GpuReading>>, owner: Owner) -> Option<bool> {
    judge(&paths(held), readings, |_| owner).is_working.known().copied()
}

#[test]
fn a_job_without_an_accelerator_is_not_working_on_one() {
    let found = read(&[1], &paths("null pts/0 infiniband/uverbs0 nvme0n1 shm/nvidia0"));
    assert_eq!((found.is_working, found.gpus), (Reading::Known(false), Vec::new()));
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
        assert_eq!(answer(held, &node, Owner::Unclear), expected, "{held}");
    }
}

#[test]
fn an_accelerator_that_cannot_be_read_is_unknown() {
    for name in ["kfd", "dri/renderD128", "accel0", "accel/accel0", "hl0", "neuron3", "vfio/12"] {
        assert!(read(&[1], &paths(name)).is_working.why_unknown().unwrap().contains(name));
    }
    let failed = Reading::Unknown("NVML crashed".to_owned());
    assert_eq!(judge(&paths("nvidia0"), &failed, |_| Owner::Job).is_working.why_unknown(), Some("NVML crashed"));
}

#[test]
fn the_owner_of_the_work_counts_for_more_than_the_open_device() {
    assert_eq!(answer("nvidia0 nvidia1", &node(&[WORKING, WAITING]), Owner::Others), Some(false));
    assert_eq!(answer("nvidiactl", &node(&[WORKING]), Owner::Job), Some(true));
}

#[test]
fn a_process_that_is_gone_or_holds_no_gpu_leaves_the_owner_unclear() {
    assert_eq!(owner(Some(&[7, 8]), &[8]), Owner::Job);
    for users in [None, Some(&[][..]), Some(&[u32::MAX]), Some(&[std::process::id()])] {
        assert_eq!(owner(users, &[8]), Owner::Unclear);
    }
}
