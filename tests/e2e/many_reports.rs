//! An outage or a bad library stalls all of a node's jobs together.

use iostall_tests::*;
use serde_json::json;

#[test]
fn each_of_200_kills_has_its_report_though_the_disk_is_late() {
    let all = Job::on(&Node::with(""));
    let (node, names) = (&all.node, (0..200).map(|number| format!("job-{number}")).collect::<Vec<_>>());
    let (reports, away) = (node.dir.join("state/reports"), node.dir.join("away"));
    std::fs::rename(&reports, &away).unwrap();
    for name in &names {
        all.start_in(name, "exec sleep 1000");
        let (cgroup, policy) = (all.cgroup.path.join(name), json!({"timeout": seconds(timeout())}));
        assert_eq!(
            node.ask(&json!({"request": "watch", "job": name, "cgroup": cgroup, "policy": policy}))["reply"],
            "done"
        );
    }
    wait_until("the jobs to die", || all.cgroup.processes().is_empty());
    assert_eq!(names.iter().filter(|name| node.report(name).is_null()).count(), 0);

    std::fs::rename(&away, &reports).unwrap();
    let is_written = |entry: &std::fs::DirEntry| entry.path().extension().is_some_and(|it| it == "json");
    wait_until("the reports on the disk", || reports.read_dir().unwrap().flatten().filter(is_written).count() == 200);
}
