//! What Valgrind finds when the same programs run natively.

use relog_tests::Run;

use super::{Program, SUITE};

/// How Valgrind's report of a kind of fault begins.
fn headings(kind: &str) -> &'static [&'static str] {
    match kind {
        "use-after-free" | "heap-overflow" => &["Invalid read", "Invalid write", "unaddressable"],
        "double-free" | "invalid-free" => &["Invalid free"],
        "uninitialized" => &["uninitialised"],
        "leak" => &["definitely lost"],
        _ => &["Possible data race"],
    }
}

fn report(program: &Program, arguments: &[&str]) -> String {
    let tool: &[_] = match &*program.kind {
        "race" => &["--tool=helgrind"],
        _ => &["--leak-check=full", "--show-leak-kinds=definite"],
    };
    let valgrind = Run::new("valgrind").args(["--quiet", "--log-fd=1"]).args(tool);
    let text = valgrind.arg(&program.path).args(arguments).output().text();
    text.lines().filter(|line| line.starts_with("==")).collect::<Vec<_>>().join("\n")
}

/// Another test holds relog to the same marks in the sources.
#[test]
#[ignore = "runs Valgrind a hundred times"]
fn valgrind_finds_the_same_faults_at_the_same_lines_and_none_in_the_twins() {
    for program in &SUITE.programs {
        let file = program.source.file_name().unwrap().display();
        let (faulty, place) =
            (report(program, &[]), format!("({file}:{})", program.line("fault").unwrap()));
        let is_named = headings(&program.kind).iter().any(|heading| faulty.contains(heading));
        assert!(is_named && faulty.contains(&place), "{}:\n{faulty}", program.name());
        assert_eq!(report(program, &["fixed"]), "", "{}", program.name());
    }
}
