//! Which of a pod's connections count: the kubelet's probes, `ssh`, and calls to a server outside.

use iostall_tests::*;
use serde_json::json;

use super::cluster::{Cluster, HANGS, Pod, live_for};

/// Writes a program that the kernel shows under this name, and returns its path.
fn program(job: &Job, name: &str, text: &str) -> String {
    let path = job.dir.write(name, format!("#!/usr/bin/python3\nimport http.client, socket, sys, time\n{text}"));
    job.finish(&format!("chmod +x {path}")).ok();
    path
}

#[track_caller]
fn is_waiting(pod: &Pod) {
    assert_eq!(pod.host.node.wait_for_event(&pod.job_name(), "stalled")["activity"], "waiting");
    live_for(2.0, &[pod]);
}

#[test]
fn the_kubelets_probes_are_no_progress_and_no_answer_and_another_client_is_an_answer() {
    const PROBER: &str = "while True:
    time.sleep(0.3)
    probe = http.client.HTTPConnection(sys.argv[1], int(sys.argv[2]), source_address=(sys.argv[3], 0))
    try: probe.request('GET', '/healthz'); probe.getresponse().read()
    except OSError: pass
    probe.close()";
    const SERVER: &str = "listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
while True:
    connection, (host, port) = listener.accept()
    connection.recv(1000)
    print(f'INFO: {host}:{port} - GET /healthz 200', flush=True)
    connection.send(b'HTTP/1.0 200 OK\\r\\n\\r\\n')
    connection.close()";
    let cluster = Cluster::start(1, "");
    let outside = Job::on(&cluster.nodes[0].node);
    let (kubelet, server) = (program(&outside, "kubelet", PROBER), program(&outside, "server", SERVER));
    let [probed, used] = [("probed", None), ("used", Some("127.0.0.1"))].map(|(name, client)| {
        let (mut pod, port) = (cluster.pod(name, 0).on_nodes_network().asking("on-repeat=kill"), free_port());
        let address = pod.object["status"]["hostIP"].as_str().unwrap().to_owned();
        let container = &mut pod.object["spec"]["containers"][0];
        container["ports"] = json!([{"name": "web", "containerPort": port}]);
        container["livenessProbe"] = json!({"httpGet": {"path": "/healthz", "port": "web"}});
        outside.start(&format!("exec {kubelet} {address} {port} {}", client.unwrap_or(&address)));
        pod.run(&format!("exec {server} {address} {port}"))
    });
    probed.dies();
    live_for(3.0, &[&used]);
}

#[test]
fn ssh_within_the_gang_is_no_work_and_ssh_to_the_outside_is() {
    const SERVER: &str = "listener = socket.create_server(('127.0.0.1', int(sys.argv[1])))
open(sys.argv[2], 'w')
connection = listener.accept()
time.sleep(1000)";
    const CLIENT: &str = "socket.create_connection(('127.0.0.1', int(sys.argv[1]))).recv(1)";
    let cluster = Cluster::start(2, "");
    let outside = Job::on(&cluster.nodes[0].node);
    let (sshd, ssh) = (program(&outside, "sshd", SERVER), program(&outside, "ssh", CLIENT));
    let start = |gang: &str, leads: bool, is_inside: bool| {
        let pod = |name: &str, node| {
            let pod = cluster.pod(&format!("{gang}-{name}"), node).on_nodes_network();
            pod.labelled("iostall/gang", gang).annotated("iostall/gang-size", "2")
        };
        let port = free_port();
        let serve = format!("exec {sshd} {port} {}", outside.dir.join(gang).display());
        let worker = pod("m", 1).run(if is_inside { &serve } else { HANGS });
        if !is_inside {
            outside.start(&serve);
        }
        outside.dir.wait_for(gang);
        [pod(if leads { "a" } else { "z" }, 0).run(&format!("exec {ssh} {port}")), worker]
    };
    let gangs = [start("a", true, true), start("b", false, true), start("c", true, false), start("d", false, false)];
    gangs[..2].iter().flatten().for_each(Pod::dies);
    is_waiting(&gangs[2][0]);
    is_waiting(&gangs[3][1]);
}

#[test]
fn a_busy_server_on_the_same_node_is_awaited_only_if_it_is_outside_the_gang() {
    let cluster = Cluster::start(1, "");
    let [(inside, _), (outside, _)] = [("a", "a"), ("b", "c")].map(|(gang, servers_gang)| {
        let pod = |name: String, gang| cluster.pod(&name, 0).on_nodes_network().labelled("iostall/gang", gang);
        let (port, dir) = (free_port(), &cluster.nodes[0].dir);
        dir.copy("waits.py");
        let waits = format!("exec python3 {}", dir.join("waits.py").display());
        // It keeps doing I/O that is no progress, as a rank that spins keeps using the processor.
        let noise = "python3 -c 'import os, time\nwhile os.write(1, b\"x\"): time.sleep(0.2)' > /dev/null &";
        let server = pod(format!("{gang}-server"), servers_gang).asking("count=ping");
        let server = server.start(&format!("{noise}\n{waits} serve_mutely {port}"));
        dir.wait_for(&server.file("listening"));
        let client = pod(format!("{gang}-client"), gang).asking("count=ping").run(&format!("{waits} ask {port} keep"));
        let quiet = pod(format!("{gang}-quiet"), gang).asking("count=ping").run(HANGS);
        if gang == servers_gang { server } else { server.not_asking() }.apply();
        (client, quiet)
    });
    inside.dies();
    is_waiting(&outside);
}

#[test]
fn a_head_that_polls_a_server_is_waiting() {
    let (cluster, port) = (Cluster::start(1, ""), free_port());
    let server = Job::on(&cluster.nodes[0].node);
    server.dir.copy("waits.py");
    server.start(&format!("exec python3 waits.py serve {port} answer")).dir.wait_for("listening");
    let script = format!("exec python3 {} ask {port} reconnect", server.dir.join("waits.py").display());
    let head = cluster.pod("head", 0).on_nodes_network().run(&script);
    is_waiting(&head);
    server.dir.write("stop", "");
    head.dies();
}
