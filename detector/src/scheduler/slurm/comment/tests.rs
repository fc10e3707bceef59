use super::*;

fn policy(text: &str) -> Asked {
    Asked::Policy(text.into())
}

#[test]
fn the_request_is_found_among_other_text() {
    let cases = [
        ("iostall", ""),
        ("a=b; iostall ;c", ""),
        ("iostall:timeout=10m", "timeout=10m"),
        ("project x iostall:timeout=10m for Ann", "timeout=10m"),
        ("a=b;IOSTALL: timeout=10 min, count=net on-stall=report;c", "timeout=10 min,count=net,on-stall=report"),
        ("iostall:timeout = 1h 30m $(reboot)", "timeout=1h 30m"),
        ("iostall:timeout=2 huors", "timeout=2 huors"),
        ("iostall:600;on-stall=report;x y", "600,on-stall=report"),
        ("iostall:600 account=x", "600"),
        ("iostall:01:30:00 for Ann", "01:30:00"),
        ("iostall:10m mount=/scratch", "10m"),
        ("iostall:10m;score=5;target=gpu;timeout=3;startup=init.sh", "10m"),
        ("iostall:10m for the startup test, on stall nothing", "10m"),
    ];
    for (comment, text) in cases {
        assert_eq!(request_in(comment), policy(text), "{comment}");
    }
}

#[test]
fn no_setting_of_ours_is_dropped() {
    let comments = [
        "iostall:timeout=1m on-stall = report",
        "iostall:timeout=1m on-stall report",
        "iostall:timeout=1m on-stall: report",
        "iostall:timeout=1m for Ann on-stall=report",
        "iostall:timeout=1m;project=x,on-stall=report",
        "iostall:timeout=1m iostall:on-stall=report",
        "on-stall=report iostall:timeout=1m",
        r#"{"iostall": "timeout=1m on-stall=report"}"#,
    ];
    for comment in comments {
        assert_eq!(request_in(comment), policy("timeout=1m,on-stall=report"), "{comment}");
    }
}

#[test]
fn other_ways_to_ask_are_understood() {
    let comments = [
        "iostall=timeout=10m",
        "a=b iostall = 'timeout=10m' c=d",
        "--iostall=timeout=10m",
        "iostall timeout=10m",
        "a=b;iostall,timeout=10m",
        "iostall;timeout=10m",
        r#"{"iostall":"timeout=10m","project":"x"}"#,
        r#"{"tools": [{"IOstall": {"timeout": "10m"}}]}"#,
        r#"{"note": "iostall:timeout=10m"}"#,
    ];
    for comment in comments {
        assert_eq!(request_in(comment), policy("timeout=10m"), "{comment}");
    }
    assert_eq!(request_in("iostall=10m"), policy("10m"));
    assert_eq!(request_in(r#"{"iostall": true}"#), policy(""));
    for comment in ["iostall:off", "iostall=off", "iostall off", r#"{"iostall": false}"#, "iostall:off x on-stall=kill"]
    {
        assert_eq!(request_in(comment), Asked::Off, "{comment}");
    }
}

#[test]
fn what_is_not_clear_is_refused_with_the_cure() {
    let form = "write it like iostall:timeout=10m";
    let cases = [
        ("iostall:timeout=1m onstall=report", "did you mean on-stall?"),
        ("iostall:timeout=1m --on-stall=report", "did you mean on-stall?"),
        ("iostall:timeout=1m for Ann on-stal=report", "did you mean on-stall?"),
        ("iostall:timeout=1m start-up=2h", "did you mean startup?"),
        ("iostall:timeout=1m;singal=USR1", "did you mean signal?"),
        ("iostall timout=soon", "did you mean timeout?"),
        (r#"{"iostall": {"timout": "10m"}}"#, "did you mean timeout?"),
        ("iostall:timeout=1m dry-run", "'dry-run' is not a policy key"),
        ("iostall:timeout=1m report", "'report' is not a policy key"),
        ("iostall:timeout=1m mode=report", "'mode' is not a policy key"),
        ("iostall=1", form),
        ("iostall=yes", form),
        (r#"{"iostall": 1}"#, form),
        ("iostall 10m", form),
        ("iostall -t 10m", form),
        ("iostall --timeout 10m", form),
        ("iostall(timeout=10m)", form),
        ("iostall_timeout=10m", form),
        ("{'iostall': 'timeout=10m'}", form),
        ("please use iostall timeout=10m", form),
        ("iostal:timeout=10m", form),
        ("x io-stall:timeout=10m", form),
    ];
    for (comment, cure) in cases {
        let Asked::Policy(text) = request_in(comment) else { panic!("{comment} is passed over") };
        let error = Settings::parse(&text).expect_err(comment).to_string();
        assert!(error.contains(cure), "{comment}: {error}");
    }
}

#[test]
fn a_mention_asks_for_nothing() {
    let comments = [
        "testing iostall today",
        "iostall 2 is out",
        "is the iostall timeout too short?",
        "iostall-test run=3",
        "/opt/iostall:1",
        "tool=iostall count=3",
        "install:target=/opt",
        "iostat:count=3",
        "é iostallé",
        r#"{"tool": "iostall", "timeout": 3}"#,
    ];
    for comment in comments {
        assert_eq!(request_in(comment), Asked::Nothing, "{comment}");
    }
}

#[test]
fn a_pattern_is_never_cut_short() {
    let comments = [
        "iostall:fatal='CUDA error; code 7,8' for Ann",
        r#"a=b; iostall:fatal="CUDA error; code 7,8"; c=d"#,
        r#"{"iostall": {"fatal": "CUDA error; code 7,8"}}"#,
        r#"{"iostall": "fatal='CUDA error; code 7,8'"}"#,
    ];
    for comment in comments {
        assert_eq!(request_in(comment), policy("fatal='CUDA error; code 7,8'"), "{comment}");
    }
    assert_eq!(request_in("iostall:fatal=CUDA error"), policy("fatal=CUDA error"));
    assert_eq!(request_in("iostall:10m process=align"), policy("10m"));
}
