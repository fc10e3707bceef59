use detector_client::text::decode_file;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn files(system: &str, user: &str) -> Files {
    Files { system: File::parse(system).unwrap(), user: File::parse(user).unwrap() }
}

#[test]
fn the_users_file_overrides_the_systems_and_actions_add_up() {
    let files = files(
        "timeout = 1h; rank = 2; actions = a\naction x = 'one'",
        "timeout=1.5m # less\nactions b, c d\naction x = two 'a; b'",
    );
    let expected = Section {
        timeout: Some(Duration::from_secs(90)),
        rank: Some(2),
        target: None,
        actions: ["a", "b", "c", "d"].map(String::from).into(),
    };
    assert_eq!(files.section_for(b"app"), expected);
    assert_eq!(files.resolve_action("x").unwrap(), "two 'a; b'");
}

#[test]
fn a_program_section_inherits_only_the_timeout() {
    let files = files(
        "timeout = 5m",
        "rank = 1; actions = a\nprogram sim*\nactions = b\nprogram other\ntimeout = 1; target = t",
    );
    let expected = Section {
        timeout: Some(Duration::from_secs(300)),
        rank: None,
        target: Some("sim*".into()),
        actions: vec!["b".into()],
    };
    assert_eq!(files.section_for(b"/opt/simulate"), expected);
    assert_eq!(files.section_for(b"other").target.as_deref(), Some("t"));
    assert_eq!(files.section_for(b"unrelated").actions, ["a"]);
}

#[test]
fn the_users_directories_come_first_and_the_systems_last() {
    let files = files("searchpath /s", "search /u1, '/u 2'");
    let path: Vec<&str> = files.search_path().filter_map(Path::to_str).collect();
    assert_eq!(path, ["/u1", "/u 2", DEFAULT_SEARCH[0], DEFAULT_SEARCH[1], "/s"]);
}

#[test]
fn a_mistake_gets_its_line_and_cause() {
    let mistakes = [
        ("timout = 1", "'timout' is not a keyword"),
        ("timeout = soon", "'soon' is not a duration"),
        ("timeout =", "timeout needs a value"),
        ("target = 'a", "a ' is not closed"),
        ("rank = -1", "the rank must be"),
        ("action = a", "write `action NAME = COMMAND`"),
        ("timeout-method = fast", "'fast' is not sloppy"),
    ];
    for (statement, start) in mistakes {
        let (line, cause) = File::parse(&format!("# it's fine\n\nrank = 0; {statement}\n")).unwrap_err();
        assert!(line == 3 && cause.to_string().starts_with(start), "{line}: {cause}");
    }
}

const STATEMENTS: [(&str, &str); 7] = [
    ("timeout", "2.5m"),
    ("timeout-method", "exact"),
    ("rank", "3"),
    ("target", "café*"),
    ("actions", "mail"),
    ("action note", "echo é"),
    ("search", "/home/rené/bin"),
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_file_reads_the_same_however_it_is_typed_and_saved(
        typed in prop::collection::vec(
            (0..STATEMENTS.len(), "[ \t]{0,2}", "['\"]?", "(\n|\r\n|\r|;|\n\n| # naïve; it's = \"x\r\n)"),
            0..10,
        ),
        mark in "\u{feff}?",
        final_newline in any::<bool>(),
    ) {
        let (mut clean, mut saved) = (String::new(), mark);
        for (index, space, quote, end) in &typed {
            let (key, value) = STATEMENTS[*index];
            clean += &format!("{key} = {value}\n");
            saved += &format!("{space}{key}{space}={space}{quote}{value}{quote}{space}{end}");
        }
        let saved = if final_newline { &saved } else { saved.trim_end() };
        prop_assert_eq!(File::parse(&decode_file(saved.as_bytes())).unwrap(), File::parse(&clean).unwrap());
    }

    #[test]
    fn any_text_is_read_or_refused_at_one_of_its_lines(text in "(action|program|timeout|[ =;#'\",\n\\[é1a]){0,20}") {
        if let Err((line, _)) = File::parse(&text) {
            prop_assert!((1..=text.lines().count()).contains(&line));
        }
    }
}
