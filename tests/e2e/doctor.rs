use iostall_tests::*;

#[test]
fn a_working_node_passes_with_a_live_trial() {
    let node = Node::shared();
    let text = node.cli(&["doctor"]).ok();
    assert_has(&text, "a scratch job was seen, stalled and was killed");
    if let Ok(backend) = std::env::var("IOSTALL_TEST_BACKEND") {
        assert_has(&text, &format!("back end       {backend}\n"));
    }
    assert_has(&node.log(), "the kernel side sees the self-test");
}

#[test]
fn each_failure_names_its_cure() {
    let node = Node::down("[policy]\ntimeout = 'soon'");
    let text = node.cli_as(ANN, &["doctor", "--config", "iostall.toml"]).exits(1, "").stdout;
    for cure in ["run this with sudo", "iostall.toml:2: timeout: 'soon' is not a duration", "start iostall here"] {
        assert_has(&text, cure);
    }
}

#[test]
fn auto_takes_vfs_or_says_why_not() {
    let node = Node::down("");
    node.start(&["--backend", "auto"]);
    let status = node.ask(&serde_json::json!({"request": "node"}));
    assert_eq!(status["backend"] == "syscall", status["fallback"].is_string(), "{status}");
    assert!(status["backend"] == "vfs" || std::env::var_os("IOSTALL_TEST_GUEST").is_none(), "{status}");
    assert_eq!(status["unseen_routes"], serde_json::json!([]));
}
