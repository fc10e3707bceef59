//! The metrics, and the rules and dashboard that are built on them, against a real Prometheus.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use iostall_tests::*;
use serde_json::Value;

pub fn get(port: u16, path: &str) -> Option<String> {
    let (mut stream, mut response) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .and_then(|()| stream.read_to_string(&mut response))
        .ok()?;
    Some(response.split_once("\r\n\r\n")?.1.to_owned())
}

#[test]
fn promtool_accepts_the_metrics_and_a_jobs_series_go_with_it() {
    let (node, port) = (Node::down(""), free_port());
    node.start(&["--listen", &format!("127.0.0.1:{port}")]);
    let mut job = Job::on(&node);
    job.name = "we\"ird\\\n".into();
    job.start("exec sleep 1000").watch(&[]).is_killed();
    let page = get(port, "/metrics").unwrap();
    for line in [
        "iostall_kills_total{reason=\"no-io\"} 1",
        "iostall_verdicts_total{reason=\"no-io\"} 1",
        "iostall_jobs{state=\"killed\"} 1",
        "iostall_job_idle_seconds{job_id=\"we",
    ] {
        assert_has(&page, line);
    }
    node.dir.write("page", page);
    finish(
        node.command("sh").args(["-c", "promtool check metrics < page && iostall metrics | promtool check metrics"]),
    )
    .ok();
    node.cli(&["unwatch", &job.name]).ok();
    assert!(!get(port, "/metrics").unwrap().contains("job_id="));
}

#[test]
fn the_alert_rules_pass_their_tests() {
    finish(Command::new("promtool").args(["test", "rules"]).arg(source("packaging/monitoring/alerts.test.yml"))).ok();
}

#[test]
fn the_shipped_configurations_are_valid() {
    let node = Node::down("");
    let shipped = std::fs::read_to_string(source("packaging/iostall.toml")).unwrap();
    let uncommented: String = shipped
        .lines()
        .map(|line| line.strip_prefix('#').filter(|it| !it.starts_with(' ')).unwrap_or(line).to_owned() + "\n")
        .collect();
    let mut examples = vec![shipped, uncommented];
    for page in std::fs::read_dir(source("docs")).unwrap().map(|it| it.unwrap().path()).filter(|it| it.is_file()) {
        let text = std::fs::read_to_string(page).unwrap();
        examples.extend(text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()));
    }
    assert!(examples.len() > 3);
    let key = node.dir.cluster_key();
    for example in examples {
        node.cli(&[
            "daemon",
            "--check",
            "--config",
            &node.dir.write("example.toml", example.replace("/etc/iostall/cluster.key", &key)),
        ])
        .ok();
    }
}

fn queries_in(value: &Value, found: &mut Vec<String>) {
    found.extend([&value["expr"], &value["query"]].into_iter().filter_map(|it| Some(it.as_str()?.to_owned())));
    let children =
        value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|it| it.values()));
    children.for_each(|child| queries_in(child, found));
}

#[test]
fn every_query_of_the_dashboard_and_the_rules_runs_against_a_scrape() {
    unshare_mounts();
    let (port, web) = (free_port(), free_port());
    let node = Node::with(&format!("listen = '127.0.0.1:{port}'"));
    let (hung, blocked) = (Job::on(&node), Job::on(&node));
    let _nodes_mount = Fuse::of_node(&node.dir.join("network"));
    let _fuse = Fuse::dead(&blocked.dir.join("dead"));
    blocked.start("echo > dead/file").watch(&[]).wait_for_state("blocked");
    hung.start("exec sleep 1000").watch(&[]).is_killed();

    let rules = source("packaging/monitoring/alerts.yml");
    let scrape =
        format!("{{job_name: iostall, scrape_interval: 1s, static_configs: [{{targets: ['127.0.0.1:{port}']}}]}}");
    let config =
        node.dir.write("prometheus.yml", format!("rule_files: ['{}']\nscrape_configs: [{scrape}]", rules.display()));
    let flags = [
        format!("--config.file={config}"),
        format!("--web.listen-address=127.0.0.1:{web}"),
        "--storage.tsdb.path=tsdb".into(),
    ];
    let _prometheus = Running::start(node.command("prometheus").args(flags));
    let api = |path: &str| serde_json::from_str::<Value>(&get(web, &format!("/api/v1/{path}"))?).ok();
    let query = |text: &str| {
        api(&format!("query?query={}", text.bytes().map(|byte| format!("%{byte:02x}")).collect::<String>()))
    };
    let has_data = |text: &str| query(text).is_some_and(|answer| answer["data"]["result"][0].is_object());
    wait_until("two scrapes", || has_data("rate(iostall_scans_total[1m])"));

    let (mut panels, mut alerts) = (Vec::new(), Vec::new());
    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(source("packaging/monitoring/dashboard.json")).unwrap()).unwrap();
    queries_in(&dashboard["panels"], &mut panels);
    queries_in(&api("rules").unwrap(), &mut alerts);
    assert!(panels.len() >= 8 && alerts.len() >= 7);
    panels.iter().for_each(|text| assert!(has_data(text), "{text}"));
    for text in &alerts {
        assert_eq!(query(text).unwrap()["status"], "success", "{text}");
        // An alert that is not firing gives nothing, and so would one with a misspelt metric.
        let names =
            text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("iostall_"));
        names.for_each(|name| assert!(has_data(name), "{name}"));
    }
}
