//! The page, driven in headless Chromium.

use std::{env, fs, os::unix::fs::PermissionsExt, path::Path};

use relog_analysis::{
    overview::{Life, Overview, ThreadLife},
    view::Page,
};
use relog_introspect::{ExitStatus, ProcessId, Program, Tid};
use relog_recording::Reader;
use relog_replay::{Position, Timestamp};
use relog_tests::{
    Output, Run,
    browser::{Browser, key},
    relog, relog_binary, scratch,
};
use serde_json::json;

use crate::format::TINY;
use crate::profile::{MARKUP, SHARES, sysroot};

/// Copies the command for `purpose` with its button, and runs it in a shell.
fn run_copied(browser: &Browser, purpose: &str, folder: &Path) -> Output {
    let index = browser.texts(".command h3").iter().position(|text| text == purpose).unwrap();
    browser.click(&format!(".command:nth-child({}) button", index + 1));
    let command = browser.evaluate("await navigator.clipboard.readText()");
    let relog = relog_binary();
    let path = format!("{}:{}", relog.parent().unwrap().display(), env::var("PATH").unwrap());
    let shell = Run::new("sh").args(["-c", command.as_str().unwrap()]);
    shell.env("PATH", path).within(folder).succeeds()
}

fn view_length(browser: &Browser) -> f64 {
    let view = browser.evaluate(r##"(await import("#state")).state.view"##);
    view["end"].as_f64().unwrap() - view["start"].as_f64().unwrap()
}

#[test]
fn a_reader_finds_the_crash_zooms_chooses_and_runs_the_commands() {
    let folder = scratch("view");
    let (file, page) = (folder.join("it's a.rec"), folder.join("page.html"));
    fs::copy(&SHARES.path, &file).unwrap();
    relog!["view", file, "-o", page, sysroot()].succeeds();
    assert_eq!(fs::metadata(&page).unwrap().permissions().mode() & 0o777, 0o600);
    let browser = Browser::open(&page);
    let permissions = ["clipboardReadWrite", "clipboardSanitizedWrite"];
    browser.devtools("Browser.grantPermissions", &json!({ "permissions": permissions }));

    browser.press([key::ESCAPE]);
    assert_eq!(browser.text("#facts h2"), "A whole machine");
    browser.click("#summary .danger");
    let facts = browser.text("#facts");
    assert!(facts.starts_with("server") && facts.contains("SIGSEGV at 0x10"), "{facts}");
    let whole = view_length(&browser);
    browser.press(['f']);
    assert!(view_length(&browser) < whole / 2.0);
    browser.evaluate("document.getElementById('rows').focus()");
    browser.press([key::ENTER, key::DOWN, key::DOWN]);
    assert!(browser.text("#rows [aria-selected=true]").starts_with("crasher"));
    let gdb = run_copied(&browser, "Debug the crash", &folder).text();
    assert!(gdb.contains("#0 "), "{gdb}");

    browser.press(['0']);
    browser.drag("#top", 0.9, 0.999);
    assert!(browser.text("#facts h2").starts_with("A range of"));
    run_copied(&browser, "Cut it out", &folder);
    let info = relog!["info", folder.join("range.rec"), "--json"].json();
    assert!((info["duration"].as_f64().unwrap() / whole - 0.09).abs() < 0.01, "{info}");

    for (tab, process, text) in [(3, "cp", "/tmp/server"), (4, "wget", "↔ 127.0.0.1:80")] {
        browser.click(&format!("#tabs button:nth-child({tab})"));
        browser.click("#entries .row");
        let facts = browser.text("#facts");
        assert!(facts.contains(text) && facts.contains(&format!("Process{process} ")), "{facts}");
    }
    browser.click("#tabs button:nth-child(1)");

    browser.press("/ONERROR".chars());
    assert_eq!(browser.texts("#entries .text"), [MARKUP]);
    assert!(!browser.texts("#rows .name").contains(&"shares".into()));
    browser.click("#entries .row");
    assert_eq!(browser.text("#facts pre"), MARKUP);
    assert_eq!(browser.evaluate("document.images.length"), 0);

    browser.click("#tabs button:nth-child(5)");
    browser.evaluate("document.getElementById('flame').focus()");
    browser.press([key::DOWN]);
    assert!(browser.text("#frame").starts_with("shares: "), "{}", browser.text("#frame"));

    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.press(['t']);
    assert_ne!(background(), light);
    assert_eq!(browser.complaints(), json!([]));

    // One browser serves both pages, since it takes seconds to start.
    browser.go_to(&crowded_page(&folder, 20_000));
    assert!(browser.text("#summary").contains("20,000 processes"));
    assert!(browser.text("#omissions").contains("20000 command lines are cut"));
    browser.evaluate("document.getElementById('rows').focus()");
    browser.press([key::END]);
    assert!(browser.text("#facts h2").starts_with("worker 20000"));
    assert!(browser.texts("#rows .row").len() < 50, "only the rows in sight exist");
    browser.press(['+', '+', '+', key::RIGHT]);
    assert!(browser.text("#shown").starts_with("2,"), "{}", browser.text("#shown"));

    browser.go_to(&crowded_page(&folder, 100_000));
    assert!(browser.text("#omissions").contains(" of 100000 processes are left out"));
    assert!(browser.text("#facts h2").contains("worker 777 SIGSEGV"));
    assert_eq!(browser.complaints(), json!([]));
}

/// A page of many short processes with long command lines, of which one crashes.
fn crowded_page(folder: &Path, count: u32) -> std::path::PathBuf {
    let recording = Reader::open(&TINY.path).unwrap();
    let length = recording.summary().duration() / u64::from(count);
    let life = |pid: u32| {
        let (start, position) = (u64::from(pid - 1) * length, Position::START);
        let activity = vec![((start / 1_000_000) as u32, length)];
        Life {
            id: ProcessId { pid, birth: start },
            parent: None,
            name: "worker".into(),
            program: Program { argv: vec!["x".repeat(500).as_str().into()], ..Program::default() },
            start,
            position,
            end: Some(Timestamp { position, time: start + length }),
            status: Some(if pid == 777 { ExitStatus::Killed(11) } else { ExitStatus::Code(0) }),
            cpu_time: pid.into(),
            threads: vec![ThreadLife { id: Tid(pid), name: None, start, end: None, activity }],
            signals: Vec::new(),
            earlier_signals: 0,
            is_plain_fork: false,
            argument_area: None,
        }
    };
    let processes = (1..=count).map(life).collect();
    let page = Page {
        path: &TINY.path,
        recording: &recording,
        overview: &Overview { processes, step: 1_000_000, ..Overview::default() },
        io: &Default::default(),
        profile: &Default::default(),
        omissions: &[],
    };
    let (html, path) = (page.html(), folder.join(format!("{count}.html")));
    assert!(html.len() < 10_000_000);
    fs::write(&path, html).unwrap();
    path
}

#[test]
fn without_an_output_the_page_is_opened_and_says_what_it_lacks() {
    let folder = scratch("opened");
    let opened = folder.join("opened.html");
    let browser = format!("cp --target-directory={}", opened.display());
    fs::create_dir(&opened).unwrap();
    let view = relog!["view", TINY.path].env("TMPDIR", &folder).env("BROWSER", browser).succeeds();
    let name = Path::new(view.text().trim()).strip_prefix(&folder).unwrap().to_owned();
    let page = fs::read_to_string(opened.join(name)).unwrap();
    assert!(page.contains("its processes cannot be seen"), "{view}");
}
