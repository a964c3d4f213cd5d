//! Secrets that are encoded, decrypted, torn across pages or marked, and the mistakes of users.

use std::{fs, path::PathBuf, sync::LazyLock};

use relog_cpu::{Unobserved, VirtAddr};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use relog_tests::{Mode, Recording, compile, relog, scratch};

use super::{kept, machine_since, processes, redact, replay, search::Fragments, slice};

const PLAIN: &str = "plain-7Hq2LmX9vB4kTzR8wE";
const ENCRYPTED: &str = "Zk3PfU8sN1yGd6VcJ0aWoM5t";
const TORN: &str = "b9XeK4rQ7uD2nYh5LwS0gCjA";
const MARKED: &str = "M6tRv1FzO8pIx3BqE7lUa4Ns";
const FLEETING: &str = "y2WcH9dT5mZ0fJk8VoP3iGr6";
const ARGUMENT: &str = "T4gNw7AoS1eL";

static MACHINE: LazyLock<Recording> = LazyLock::new(|| {
    let folder = scratch("secrets");
    let encrypt = |text: &str| text.bytes().zip((0x80..).step_by(3)).map(|(a, b)| a ^ b).collect();
    for (name, bytes) in [
        ("plain", PLAIN.into()),
        ("encrypted", encrypt(ENCRYPTED)),
        ("torn", [&[0; 4091], TORN.as_bytes()].concat()),
        ("marked", MARKED.into()),
        ("fleeting", encrypt(FLEETING)),
    ] {
        fs::write(folder.join(name), bytes).unwrap();
    }
    Recording::with(Mode::Auto, |record| {
        record
            .arg(format!("--copy={}:/hide", compile("secrets/hide").display()))
            .arg(format!("--copy={}:/secrets", folder.display()))
            .args(["--", "/hide", "/secrets", ARGUMENT])
    })
});

static PROCESS: LazyLock<PathBuf> =
    LazyLock::new(|| slice(&MACHINE.path, &["--process", "hide", "--children"]));

/// What the guest makes of a secret.
fn spelt(secret: &str) -> String {
    let letters = secret.bytes().flat_map(|byte| [byte >> 4, byte & 15]);
    letters.map(|digit| char::from(b"qwertyuiopasdfgh"[usize::from(digit)])).collect()
}

fn assert_all_go(input: &std::path::Path) -> PathBuf {
    let named = [PLAIN, ENCRYPTED, TORN, ARGUMENT];
    let mut arguments: Vec<_> = named.iter().flat_map(|secret| ["--string", secret]).collect();
    arguments.push("--tainted");
    let (output, report) = redact(input, &arguments);
    let secrets = named.into_iter().chain([MARKED]);
    Fragments::of(secrets.flat_map(|each| [each.into(), spelt(each)]))
        .assert_removed(input, &output);
    assert!(kept(&report) > 0.5 && kept(&report) < 1.0, "{report}");

    let hidden = |label| format!("{label} <{}>\n", "*".repeat(48));
    let lines = ["plain", "child", "decrypted", "torn", "marked"].map(hidden).concat();
    let sum: u32 = MARKED.bytes().map(u32::from).sum();
    assert_eq!(replay(&output), format!("{lines}sum {sum}\ndone\n"));
    relog!["audit", output].args(&arguments).succeeds();
    assert!(relog!["ps", output].succeeds().text().contains("/hide /secrets ************"));
    output
}

#[test]
#[ignore = "replays the boot a dozen times"]
fn secrets_and_what_is_made_of_them_leave_an_original() {
    assert_all_go(&MACHINE.path);
}

#[test]
fn secrets_leave_the_snapshot_of_an_original() {
    let (output, report) = redact(&MACHINE.path, &["--string", PLAIN, "--string", ARGUMENT]);
    Fragments::of([PLAIN, &spelt(PLAIN), ARGUMENT]).assert_removed(&MACHINE.path, &output);
    assert!(kept(&report) > 0.999, "{report}");
}

#[test]
fn secrets_and_what_is_made_of_them_leave_a_machine_which_can_be_sliced() {
    let output =
        assert_all_go(&machine_since(&MACHINE.path, &processes(&MACHINE.path, "/hide")[0]));
    let sliced = slice(&output, &["--process", "hide", "--children"]);
    assert!(relog!["verify", sliced, "--json"].json()["instructions"].as_u64() > Some(50_000));
}

#[test]
fn they_leave_a_process_slice_which_can_be_redacted_again() {
    let output = assert_all_go(&PROCESS);
    let (again, _) = redact(&output, &["--string", FLEETING]);
    relog!["audit", output, "--string", FLEETING, "--every-write"].output().with_status(1);
    relog!["audit", again, "--string", FLEETING, "--every-write"].succeeds();
    let stages = &relog!["info", again, "--json"].json()["stages"];
    assert_eq!(stages[2], "redact --linkage index");
}

#[test]
fn a_secret_that_only_the_kernel_puts_together_goes_with_what_its_pieces_made() {
    let encoded: String = ARGUMENT.bytes().map(|byte| char::from(byte + 1)).collect();
    let machine = Recording::with(Mode::Auto, |record| {
        record
            .arg(format!("--copy={}:/pieces", compile("secrets/pieces").display()))
            .args(["--", "/pieces", &encoded, ARGUMENT])
    });
    let (output, _) = redact(&machine.path, &["--string", ARGUMENT]);
    assert_eq!(replay(&output), "*".repeat(machine.output.text().len()));
    Fragments::of([ARGUMENT]).assert_removed(&machine.path, &output);
}

#[test]
fn a_buffer_that_a_secret_chose_is_neither_printed_nor_stored() {
    let machine = Recording::with(Mode::Auto, |record| {
        record
            .arg(format!("--copy={}:/table", compile("secrets/table").display()))
            .args(["--", "/table", ARGUMENT])
    });
    let text = machine.output.text();
    let table = u64::from_str_radix(&text.lines().next().unwrap()[2..], 16).unwrap();
    for selection in [&[][..], &["--process", "table"]] {
        let (output, _) = redact(&machine.path, &[&["--string", ARGUMENT], selection].concat());
        let printed = replay(&output);
        assert!(!printed.contains('#') && printed.ends_with("\ndone\n"), "{printed}");
        let mut replay = Replay::open(&Reader::open(&output).unwrap(), 0).unwrap();
        while replay.run(u64::MAX, &mut Unobserved).unwrap() != Stop::End {
            let page_tables = replay.cpu().system().page_tables();
            let is_stored =
                |byte: u8| replay.read(page_tables, VirtAddr(table + u64::from(byte)), &mut [0]);
            assert!(
                ARGUMENT.bytes().all(|byte| is_stored(byte) == is_stored(b'b')),
                "{selection:?}"
            );
        }
    }
}

#[test]
fn only_index_linkage_follows_a_table() {
    for (linkage, stays) in [("copy", true), ("data", true), ("index", false)] {
        let (output, _) = redact(&PROCESS, &["--pattern", "plain-\\w{18}", "--linkage", linkage]);
        assert_eq!(replay(&output).contains(&spelt(PLAIN)), stays, "{linkage}");
        assert_eq!(Fragments::of([PLAIN]).find(&output), None);
    }
}

#[test]
fn audit_says_where_a_secret_is_but_not_what() {
    let run = || relog!["audit", *PROCESS, "--string", ENCRYPTED];
    let text = run().output().with_status(1).text();
    assert!(
        text.contains("the --string: 24 bytes in memory at") && text.contains("in hide (pid"),
        "{text}"
    );
    assert!(!text.contains(&ENCRYPTED[..8]));
    let found = run().arg("--json").output().with_status(1).json();
    assert_eq!(found["findings"][0]["name"], "hide");
    assert!(found["findings"][0]["time"].as_f64().unwrap() > 0.0);
}

#[test]
fn mistakes_get_a_message_and_no_output() {
    let folder = scratch("mistakes");
    let run = || relog!["redact", *PROCESS, "-o", folder.join("out.rec")];
    let typo = PLAIN.replace('E', "e");
    for (arguments, status, message) in [
        (&["--string", "no-such-secret"][..], 1, "not found: the --string;"),
        (&["--string", TORN, "--string", &typo], 1, "--string number 2 (only parts of it occur)"),
        (&["--preset", "pem"], 1, "not found: --preset pem"),
        (&["--string", ""], 2, "is empty"),
        (&["--string", "abc"], 2, "shorter than 4 bytes"),
        (&["--pattern", "key=[a-"], 2, "not a valid regular expression"),
        (&["--pattern", "\\w*"], 2, "fewer than 4 bytes"),
        (&["--pattern", "(?s).{8}"], 1, "nearly everything"),
        (&["--string-file", "/no/such/file"], 2, "cannot read the secrets file"),
        (&[], 2, "required"),
    ] {
        run().args(arguments).fails(status, message);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}

#[test]
fn a_secrets_file_from_windows_works() {
    let file = scratch("list").join("secrets.txt");
    fs::write(&file, format!("\u{feff}{PLAIN}\r\n\r\n{TORN}")).unwrap();
    let (output, _) = redact(&PROCESS, &["--string-file", file.to_str().unwrap()]);
    Fragments::of([PLAIN, TORN]).assert_removed(&PROCESS, &output);
}
