//! The daemon starts on the released prolog's spool, and on the released daemon's state directory.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use iostall_tests::*;
use nix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::fields::assert_kept;
use super::recordings::{self, C274325, R88F9974, Release};
use crate::slurm_site::Site;

fn site_without_daemon() -> Site {
    let site = Site::new(|_| String::new());
    site.node().kill();
    site
}

#[track_caller]
fn assert_no_verdict(node: &Node, jobs: &[&str]) {
    jobs.iter().for_each(|job| assert_eq!(node.events(job, "stalled"), Vec::<Value>::new()));
}

#[test]
fn the_spool_is_picked_up() {
    let site = site_without_daemon();
    let node = site.node();
    C274325.copy_spool(&site, "spool");
    site.start_step(101, "batch", "exec workload write");
    site.job.start_in("slurmstepd.scope/s5K1KKYAYG5D00/step_batch/user/task_0", "exec workload write");
    site.start_step(103, "batch", "exec sleep 1000");
    node.start(&[]);

    for (job, seconds) in [("101", 4.0), ("102", 6.0), ("104", timeout().as_secs_f64())] {
        let status = node.status(job);
        assert_eq!([&status["timeout_seconds"], &status["uid"]], [&json!(seconds), &json!(ANN)]);
    }
    std::thread::sleep(Duration::from_secs(9));
    assert_no_verdict(node, &["101", "102"]);
    site.job.dir.write("stop", "");
    ["101", "102"].iter().for_each(|job| _ = node.wait_for_event(job, "killed"));
    assert!(node.status("103").is_null(), "it did not ask to be watched");
    assert_eq!(site.job.cgroup.processes().len(), 1);
}

/// Starts a script in a registration's cgroup, and gives the record that cgroup's ID and this boot's clock.
fn bring_to_life(site: &Site, registration: &mut Value, script: &str) {
    let origin = &registration["origin"];
    let job = format!("slurmstepd.scope/job_{}", origin["id"]);
    let (cgroup, task) = match (origin["path"].as_str(), origin["step"].as_u64()) {
        (Some(path), _) => (path.to_owned(), ""),
        (None, None) => (job, "/step_batch/user/task_0"),
        (None, Some(step)) => (format!("{job}/step_{step}"), "/user/task_0"),
    };
    site.job.start_in(&format!("{cgroup}{task}"), script);
    registration["cgroup"]["id"] = site.job.cgroup.path.join(cgroup).metadata().unwrap().ino().into();

    let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap()).as_nanos() as u64;
    let started = registration["memory"]["first_process"].as_u64().unwrap();
    for field in ["/memory/first_process", "/memory/paused_until", "/pauses/staging", "/watched_since"] {
        if let Some(time) = registration.pointer_mut(field).filter(|time| !time.is_null()) {
            *time = (now + time.as_u64().unwrap() - started).into();
        }
    }
}

/// Returns the names of the jobs that have processes.
fn start_on_recorded_state(release: Release, site: &Site) -> Vec<String> {
    let (dir, mut names) = (&site.node().dir, Vec::new());
    std::fs::remove_dir_all(dir.join("state")).unwrap();
    release.copy_spool(site, "state-spool");
    for file in release.copy(site, "state", "state").iter().filter(|file| file.starts_with("state/jobs/")) {
        let mut registration = recordings::json(&dir.read(file));
        if !registration["cgroup"].is_null() {
            bring_to_life(site, &mut registration, "exec workload write");
            dir.write(file, registration.to_string());
            names.push(registration["name"].as_str().unwrap().to_owned());
        }
    }
    site.node().start(&[]);
    names
}

/// Returns the present events.
#[track_caller]
fn assert_events_and_report_are_kept(release: Release, site: &Site) -> Value {
    let without_format = |text: &str| {
        let mut record = recordings::json(text);
        record.as_object_mut().unwrap().remove("format");
        record
    };
    let events = site.node().ask(&json!({"request": "events"}));
    for (index, line) in release.read(site, "state/events.jsonl").lines().enumerate() {
        let (recorded, present) = (without_format(line), &events["events"][index]);
        assert_kept(&recorded, present);
        assert_eq!([&recorded["time"], &recorded["message"]], [&present["time"], &present["message"]]);
    }
    let report = without_format(&release.read(site, "state/reports/c4410f72e4467dfe7d9cd78edbb2f578.json"));
    assert_kept(&report, &site.node().report("hung"));
    assert_eq!(report["message"], site.node().report("hung")["message"]);
    events
}

#[test]
fn the_state_of_88f9974_opens_whole_and_its_jobs_die_only_when_they_hang() {
    const RUN: &str = "run-0-13707";
    let site = site_without_daemon();
    let (node, live) = (site.node(), start_on_recorded_state(R88F9974, &site));
    assert_eq!(node.metric("iostall_errors_total{kind=\"state\"}"), Some(0.0));
    assert_events_and_report_are_kept(R88F9974, &site);
    let history: Vec<_> = R88F9974.read(&site, "state/history/00000000.jsonl").lines().map(recordings::json).collect();
    assert_eq!(node.history(0, &[]), history);
    let timeouts = [("changed", 4.0), ("library", 5.0), ("paused", 3.0), ("spread", 3.0), ("301", 3.0), (RUN, 3.0)];
    assert_eq!(live.len(), timeouts.len());
    for (job, seconds) in timeouts {
        assert_eq!(node.status(job)["timeout_seconds"], seconds, "{job}");
    }
    assert_has(node.status("changed")["report_only"].as_str().unwrap(), "storage work");
    assert!(node.status("paused")["longest_gap_seconds"].as_f64().unwrap() >= 0.011);

    node.cli(&["arm"]).ok();
    std::thread::sleep(Duration::from_secs(8));
    assert_no_verdict(node, &timeouts.map(|(job, _)| job));
    site.job.dir.write("stop", "");
    for job in live.iter().filter(|job| *job != "paused") {
        node.wait_for_event(job, "killed");
    }
    assert_no_verdict(node, &["paused"]);
    node.cli(&["resume", "--name", "staging", "--job", "paused"]).ok();
    node.wait_for_event("paused", "killed");
}

/// Its guard tells of the exit status in a request of its own, and takes no notice of the refusal.
#[test]
fn a_run_that_88f9974_started_attaches_and_ends() {
    const RUN: &str = "run-0-13707";
    let site = site_without_daemon();
    start_on_recorded_state(R88F9974, &site);
    let ask = |request: Value| site.node().ask(&request);
    assert_eq!(ask(json!({"request": "attach", "job": RUN}))["reply"], "done");
    assert_eq!(ask(json!({"request": "describe", "job": RUN, "command": null, "exit_status": 0}))["reply"], "error");
    assert_eq!(ask(json!({"request": "status", "job": RUN}))["jobs"][0]["name"], "sweep");
    assert_eq!(ask(json!({"request": "end", "job": RUN, "release": true}))["reply"], "ended");
    let record = &site.node().history(0, &[RUN])[0];
    assert_eq!([&record["end"], &record["command"]], ["exited", "workload write"]);
}

#[test]
fn the_state_opens_whole() {
    let site = site_without_daemon();
    let (node, live) = (site.node(), start_on_recorded_state(C274325, &site));
    assert_eq!(node.metric("iostall_errors_total{kind=\"state\"}"), Some(0.0));
    assert_eq!(node.metric("iostall_armed"), Some(0.0));
    assert_eq!(live.len(), 6);
    for job in live.iter().map(String::as_str).chain(["waiting"]) {
        assert_eq!(node.wait_for_event(job, "watched")["reason"], "daemon-restarted", "{job}");
        assert_eq!(node.status(job)["timeout_seconds"], if job == "library" { 5.0 } else { 3.0 }, "{job}");
    }
    assert_eq!(node.status("watched")["uid"], ANN);

    let events = assert_events_and_report_are_kept(C274325, &site);
    let ended = events["events"].as_array().unwrap().iter().filter(|event| event["event"] == "ended");
    let figures = |it: &Value| json!([it["job"], it["uid"], it["longest_gap_seconds"]]);
    let (ended, history): (Vec<_>, Vec<_>) =
        (ended.map(figures).collect(), node.history(0, &[]).iter().map(figures).collect());
    assert!(!ended.is_empty() && history == ended, "{history:?} {ended:?}");
}

#[test]
fn stored_jobs_live_while_they_write_and_die_when_they_hang() {
    let site = site_without_daemon();
    let (node, live) = (site.node(), start_on_recorded_state(C274325, &site));
    let live: Vec<&str> = live.iter().map(String::as_str).collect();
    node.cli(&["arm"]).ok();
    std::thread::sleep(Duration::from_secs(8));
    assert_no_verdict(node, &live);

    site.job.dir.write("stop", "");
    live.iter().filter(|job| **job != "paused").for_each(|job| _ = node.wait_for_event(job, "killed"));
    assert_no_verdict(node, &["paused", "waiting"]);
    assert_eq!([&node.status("paused")["state"], &node.status("waiting")["state"]], ["paused", "pending"]);

    node.cli(&["resume", "--job", "paused"]).ok();
    site.job.start_in("waiting", "exec sleep 1000");
    ["paused", "waiting"].iter().for_each(|job| _ = node.wait_for_event(job, "killed"));
    assert_eq!(site.job.cgroup.processes(), Vec::<u32>::new());
}

/// Stores a copy of the recorded job `watched` with another name and settings, and starts `script` in it.
fn store_watch(site: &Site, name: &str, settings: Value, script: &str) {
    let files = std::fs::read_dir(C274325.path("state/jobs")).unwrap().map(|entry| entry.unwrap().file_name());
    let mut recorded =
        files.map(|file| recordings::json(&C274325.read(site, &format!("state/jobs/{}", file.display()))));
    let mut registration = recorded.find(|it| it["name"] == "watched").unwrap();
    registration["name"] = name.into();
    registration["origin"]["path"] = json!(site.job.cgroup.path.join(name));
    registration["settings"] = settings;
    bring_to_life(site, &mut registration, script);
    site.node().dir.write(&format!("state/jobs/{name}.json"), registration.to_string());
}

#[test]
fn a_stored_job_is_spared_for_its_work_unless_it_asked_for_the_kill() {
    let site = site_without_daemon();
    let (node, limit, work) = (site.node(), seconds(timeout()), "exec workload busy compute");
    store_watch(&site, "plain", json!({"timeout": limit}), work);
    store_watch(&site, "strict", json!({"timeout": limit, "on-busy": "kill"}), work);
    node.start(&[]);
    node.wait_for_event("strict", "killed");
    node.wait_for_event("plain", "stalled");
    wait_timeouts(2.0);
    assert_eq!(node.report("plain")["outcome"], "report");
    assert!(site.is_populated("plain"));
}

#[test]
fn a_stored_duration_that_is_now_refused_keeps_its_length() {
    let site = site_without_daemon();
    let node = site.node();
    store_watch(&site, "stored", json!({"timeout": "25:61:61", "grace": "0.5:00:00"}), "exec sleep 1000");
    let spooled = C274325.read(&site, "spool/101.json").replace("timeout=4s", "timeout=25:61:61");
    node.dir.write("socket.jobs/101.json", spooled);
    site.start_step(101, "batch", "exec sleep 1000");
    node.start(&[]);
    for job in ["stored", "101"] {
        node.wait_for_event(job, "watched");
        node.cli_as(ANN, &["set", "--job", job, "--warn-at", "50%"]).ok();
    }
    node.restart();
    assert_eq!(["stored", "101"].map(|job| node.status(job)["timeout_seconds"].clone()), [93_721.0; 2]);
    assert_eq!(node.metric("iostall_errors_total{kind=\"state\"}"), Some(0.0));
}
