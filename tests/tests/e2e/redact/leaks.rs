//! What ordinary programs make of a secret: characters, escapes and pipelines.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_tests::{Mode, Recording, debian_root, relog, scratch, scripts_root, source};

use super::{kept, machine_since, processes, redact, replay, search::Fragments, slice};

const PASSWORD: &str = "Zq7vXk@t2PbLw/9RmYcE";
/// The capitals of `MIXED`.
const FILTERED: &str = "KWQJXVBZHDGM";
const MIXED: &str = "KaeWoQiuJnXsrVtBleZoHaDiGnM";
const LATE: &str = "Mc4hJd8sWn2Tg6Fy";
const LATE_IN_ROT13: &str = "Zp4uWq8fJa2Gt6Sl";

/// Each `true NAME` marks a time to slice at.
const SCRIPT: &str = r#"
    cd /secrets
    /bin/true long
    cat short; dd if=long of=/dev/null bs=32k status=none
    /bin/true window
    cat disguised
    /bin/true pipe
    bash -c 'read -r s <password; echo before; echo "$s" | fold -w3 | sed s/$/x/; echo after' piped
    /bin/true traced
    cat late | tee /dev/stderr | tee | tee | tee | tee | tee | tee | tee | tr A-Za-z N-ZA-Mn-za-m
    /bin/true parent
    bash -c 'read -r unexported <password; /usr/bin/whoami; :'
    /bin/true perl
    perl -e 'open F, "password"; @c = split //, <F>; %up = map { $_, uc } "a".."z";
        print "joined ", join("x", @c), "\nmapped ", map({ $up{$_} } @c), "\nuntouched ", 6 * 7, "\n"'
    /bin/true python
    python3 -S /characters.py
"#;

fn disguises() -> [String; 6] {
    let spread = |with| PASSWORD.chars().map(String::from).collect::<Vec<_>>().join(with);
    [
        PASSWORD.replace('@', "%40").replace('/', "%2F"),
        PASSWORD.bytes().map(|byte| format!("\\u{byte:04x}")).collect(),
        PASSWORD.to_lowercase(),
        PASSWORD.chars().rev().collect(),
        spread("\0"),
        spread(" "),
    ]
}

static MACHINE: LazyLock<Recording> = LazyLock::new(|| {
    let folder = scratch("secrets");
    let disguised = disguises().map(|form| format!("<{form}>\n")).concat();
    let late = format!("{LATE_IN_ROT13}\n");
    let list = |name, numbers: std::ops::Range<u32>| {
        format!("{name}={};\n", numbers.map(|it| format!("{it},")).collect::<String>())
    };
    let (short, long) = (list("short", 101_000..101_851), list("long", 234_000..237_000));
    for (name, text) in [
        ("short", &*short),
        ("long", &long),
        ("password", PASSWORD),
        ("mixed", MIXED),
        ("late", &late),
        ("disguised", &disguised),
    ] {
        fs::write(folder.join(name), text).unwrap();
    }
    Recording::with(Mode::Auto, |record| {
        record
            .args(["--memory", "256M", "--rootfs"])
            .arg(debian_root())
            .arg(format!("--copy={}:/secrets", folder.display()))
            .arg(format!(
                "--copy={}:/characters.py",
                source("guests/secrets/characters.py").display()
            ))
            .args(["--", "sh", "-c", SCRIPT])
    })
});

/// The machine from one mark of the script to another.
fn between(first: &str, last: &str) -> PathBuf {
    static MARKS: LazyLock<Vec<serde_json::Value>> =
        LazyLock::new(|| processes(&MACHINE.path, "/bin/true"));
    let time = |name| &MARKS.iter().find(|mark| mark["argv"][1] == name).unwrap()["end"];
    slice(&MACHINE.path, &["--time", &format!("{}..{}", time(first), time(last))])
}

fn printed(file: &Path) -> String {
    let output = relog!["replay", file].succeeds();
    output.text() + &output.stderr
}

/// What follows a label on its line.
#[track_caller]
fn line<'a>(text: &'a str, label: &str) -> &'a str {
    let found = text.lines().find_map(|line| line.strip_prefix(label));
    found.unwrap_or_else(|| panic!("no {label} in {text}")).trim()
}

#[test]
fn disguises_that_nobody_decodes_go_from_a_snapshot_with_a_warning() {
    let (input, output) = (between("window", "pipe"), scratch("window").join("out.rec"));
    let run = relog!["redact", input, "-o", output, "--string", PASSWORD].succeeds();
    Fragments::of(disguises()).assert_removed(&input, &output);
    assert!(replay(&output).starts_with(&format!("<{}>\n", "*".repeat(24))), "{}", replay(&output));
    assert!(run.stderr.contains("was already in memory when"));
    assert!(run.text().contains("\nChecked: ") && run.text().contains("\nNot checked: "));

    let printer = slice(&input, &["--process", "cat"]);
    relog!["audit", printer, "--string", PASSWORD].output().with_status(1);
}

#[test]
fn short_pieces_in_a_pipe_go_from_a_slice_that_is_made_in_the_same_go() {
    let input = between("pipe", "traced");
    let (output, _) = redact(&input, &["--string", PASSWORD, "--process", "bash", "--children"]);
    assert_eq!(relog!["info", output, "--json"].json()["level"], "process");
    let plain = slice(&input, &["--process", "bash", "--children"]);
    let masked = |each| if PASSWORD.contains(each) { '*' } else { each };
    let (before, after) = (replay(&plain), replay(&output));
    let secret_part = &before["before\n".len()..before.len() - "after\n".len()];
    assert_eq!(
        after,
        format!("before\n{}after\n", secret_part.chars().map(masked).collect::<String>())
    );

    let calls = |file| relog!["strace", file].succeeds().text().matches("write(").count();
    assert_eq!(calls(&output), calls(&plain));
    assert!(fs::metadata(&output).unwrap().len() < fs::metadata(&plain).unwrap().len());
}

#[test]
fn a_time_is_cut_out_after_the_secret_has_been_followed_through_what_came_before() {
    let input = between("pipe", "traced");
    let sed = &processes(&input, "sed")[0];
    let range = format!("{}..", sed["start"]);
    let (output, _) = redact(&input, &["--string", PASSWORD, "--time", &range]);
    let text = replay(&output);
    assert!(text.starts_with("***x\n***x\n") && text.ends_with("after\n"), "{text}");
}

#[test]
fn the_last_moments_are_cut_out_in_the_same_way() {
    let input = between("pipe", "traced");
    let end = relog!["ps", input, "--json"].json();
    let ends = end.as_array().unwrap().iter().filter_map(|process| process["end"].as_f64());
    let length = ends.fold(0.0, f64::max) - processes(&input, "sed")[0]["start"].as_f64().unwrap();
    let (output, _) = redact(&input, &["--string", PASSWORD, "--last", &format!("{length:.6}")]);
    let text = replay(&output);
    assert!(text.starts_with("***x\n***x\n") && text.ends_with("after\n"), "{text}");
}

#[test]
fn the_slice_of_a_command_lacks_the_variables_of_its_shell_and_shows_its_exec() {
    let input = between("parent", "perl");
    let pid = processes(&input, "/usr/bin/whoami")[0]["pid"].to_string();
    let whole = slice(&input, &["--process", &pid, "--whole-pages"]);
    for output in
        [slice(&input, &["--process", "whoami"]), slice(&MACHINE.path, &["--process", &pid])]
    {
        Fragments::of([PASSWORD]).assert_removed(&whole, &output);
        let calls = relog!["strace", output].succeeds().text();
        assert!(calls.contains(r#"execve("/usr/bin/whoami", ["/usr/bin/whoami"], "#), "{calls}");
    }
}

#[test]
fn a_match_whose_end_is_out_of_sight_is_an_error() {
    let (input, output) = (between("long", "window"), scratch("long").join("out.rec"));
    for pattern in ["short=[0-9,]+", "short=[0-9,]+;"] {
        let printed = replay(&redact(&input, &["--pattern", pattern]).0);
        assert!(!printed.contains("101000") && !printed.contains("101850"), "{pattern}");
    }
    for pattern in ["long=[0-9,]+", "long=[0-9,]+;"] {
        relog!["redact", input, "-o", output, "--pattern", pattern].fails(1, "more than 4 KiB");
        assert!(!output.exists());
    }
}

#[test]
fn a_secret_is_traced_back_through_a_long_pipeline() {
    let input = between("traced", "parent");
    let (output, _) = redact(&input, &["--string", LATE]);
    assert!(printed(&input).contains(LATE_IN_ROT13));
    Fragments::of([LATE, LATE_IN_ROT13]).assert_removed(&input, &output);
}

/// Asserts that nothing but the `joints` is left of each labelled line.
#[track_caller]
fn assert_masked(input: &Path, output: &Path, lines: &[(&str, &str)]) {
    let (before, after) = (replay(input), replay(output));
    for (label, joints) in lines {
        assert_eq!(line(&after, label).len(), line(&before, label).len());
        assert!(line(&after, label).chars().all(|it| it == '*' || joints.contains(it)), "{after}");
    }
    assert_eq!(line(&after, "untouched"), line(&before, "untouched"), "{after}");
}

#[test]
fn perl_does_not_lose_a_secret_that_it_handles_by_characters() {
    let input = between("perl", "python");
    let (output, report) = redact(&input, &["--string", PASSWORD]);
    assert_masked(&input, &output, &[("joined", "x"), ("mapped", "")]);
    assert!(kept(&report) > 0.8, "{report}");
}

static PYTHON: LazyLock<PathBuf> =
    LazyLock::new(|| machine_since(&MACHINE.path, &processes(&MACHINE.path, "python3")[1]));

#[test]
fn python_does_not_lose_a_secret_that_it_handles_by_characters() {
    let (output, _) = redact(&PYTHON, &["--string", PASSWORD]);
    let lines = [
        ("quoted p=", "%"),
        ("joined", "x"),
        ("alternate", ""),
        ("reversed", "y"),
        ("mapped", ""),
        ("looped", "z"),
    ];
    assert_masked(&PYTHON, &output, &lines);
    assert_eq!(line(&replay(&output), "mixed"), MIXED);
}

#[test]
fn a_secret_that_python_picks_out_by_characters_goes_from_its_source() {
    let (output, _) = redact(&PYTHON, &["--string", FILTERED]);
    assert_eq!(line(&replay(&output), "mixed"), MIXED.replace(char::is_uppercase, "*"));
    assert_masked(&PYTHON, &output, &[("filtered", "")]);
    assert_eq!(line(&replay(&output), "joined"), line(&replay(&PYTHON), "joined"));
}

/// Records a command in a root with PHP and node, and returns what its redacted machine prints. Its
/// redacted slice must print no more.
fn printed_without_password(command: &[&str]) -> String {
    let secret = scratch("whole").join("secret");
    fs::write(&secret, PASSWORD).unwrap();
    let recording = Recording::with(Mode::Auto, |record| {
        let copy = format!("--copy={}:/secret", secret.display());
        record
            .args(["--memory=256M", &copy, "--rootfs"])
            .arg(scripts_root())
            .arg("--")
            .args(command)
    });
    let (output, report) = redact(&recording.path, &["--string", PASSWORD]);
    assert!(kept(&report) >= 0.99, "{report}");
    let size = |file: &Path| fs::metadata(file).unwrap().len();
    assert!(size(&output) <= size(&recording.path));
    let (sliced, _) = redact(&recording.path, &["--string", PASSWORD, "--process", command[0]]);
    assert_eq!(replay(&sliced).trim_matches(['*', '\n']), "");
    replay(&output)
}

#[test]
#[ignore = "needs a root with PHP and node, and redacts three boots"]
fn interpreters_lose_no_character_and_the_machine_keeps_99_percent() {
    let python = "print(''.join(list(open('/secret').read())[1::2]))";
    let php = r#"$s = file_get_contents("/secret"); for ($i = 1; $i < 20; $i += 2) echo $s[$i]; echo "\n";"#;
    let node = "console.log(fs.readFileSync('/secret', 'utf8').split('').filter((_, i) => i % 2).join(''))";
    for command in
        [&["python3", "-S", "-c", python][..], &["php", "-n", "-r", php], &["node", "-e", node]]
    {
        // In node the newline goes too.
        let end = if command[0] == "node" { '*' } else { '\n' };
        assert_eq!(printed_without_password(command), format!("**********{end}"), "{}", command[0]);
    }
}
