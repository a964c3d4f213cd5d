//! Random pipelines of ordinary transformations, in five languages. What each prints is made from
//! its secret, and must be nowhere in the redacted file.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use relog_tests::{Mode, Recording, debian_root, relog, scratch, scripts_root};

use super::{machine_since, processes, redact, replay, search::Fragments};

/// How to write a program that reads the file `SECRET` into a variable, changes that and prints it.
struct Language {
    command: &'static str,
    start: &'static str,
    /// Each leaves one line of text: encode in three ways, split and join, reverse, slice, format,
    /// compress, pipe, write and read back, and change case.
    steps: [&'static str; 11],
    end: &'static str,
}

const PYTHON: Language = Language {
    command: "python3 -S",
    start: "import binascii, os, urllib.parse, zlib\ns = open('SECRET').read()",
    steps: [
        "s = s.encode().hex()",
        "s = binascii.b2a_base64(s.encode(), newline=False).decode()",
        "s = urllib.parse.quote(s)",
        "s = 'x'.join(list(s))",
        "s = ''.join(reversed(s))",
        "s = s[1:]",
        "s = 'k=%s;' % s",
        "s = zlib.compress(s.encode()).hex()",
        "r, w = os.pipe(); os.write(w, s.encode()); s = os.read(r, 65536).decode()",
        "f = open('/tmp/t', 'w'); f.write(s); f.close(); s = open('/tmp/t').read()",
        "s = s.upper()",
    ],
    end: "print(s)",
};

const PERL: Language = Language {
    command: "perl",
    start: "use MIME::Base64; open F, 'SECRET'; $s = <F>;",
    steps: [
        "$s = unpack 'H*', $s;",
        "$s = encode_base64($s, '');",
        "$s =~ s/(\\W)/sprintf '%%%02X', ord $1/ge;",
        "$s = join 'x', split //, $s;",
        "$s = reverse $s;",
        "$s = substr $s, 1;",
        "$s = sprintf 'k=%s;', $s;",
        "require Compress::Zlib; $s = unpack 'H*', Compress::Zlib::compress($s);",
        "pipe R, W; print W $s; close W; $s = <R>;",
        "open T, '>/tmp/t'; print T $s; close T; open T, '/tmp/t'; $s = <T>;",
        "$s = uc $s;",
    ],
    end: "print qq($s\\n);",
};

const SHELL: Language = Language {
    command: "bash",
    start: "s=$(<SECRET)",
    steps: [
        r#"s=$(printf %s "$s" | od -An -v -tx1 | tr -d ' \n')"#,
        r#"s=$(printf %s "$s" | base64 -w0)"#,
        "s=${s//@/%40}",
        r#"s=$(echo "$s" | fold -w1 | paste -sdx)"#,
        r#"s=$(echo "$s" | rev)"#,
        "s=${s:1}",
        r#"printf -v s 'k=%s;' "$s""#,
        r#"s=$(printf %s "$s" | gzip | tail -c +11 | base64 -w0)"#,
        r#"s=$(echo "$s" | cat)"#,
        r#"echo "$s" >/tmp/t; read -r s </tmp/t"#,
        "s=${s^^}",
    ],
    end: r#"echo "$s""#,
};

const PHP: Language = Language {
    command: "php -n",
    start: "<?php $s = file_get_contents('SECRET');",
    steps: [
        "$s = bin2hex($s);",
        "$s = base64_encode($s);",
        "$s = urlencode($s);",
        "$s = implode('x', str_split($s));",
        "$s = strrev($s);",
        "$s = substr($s, 1);",
        "$s = sprintf('k=%s;', $s);",
        "$s = bin2hex(gzcompress($s));",
        "$s = exec('echo ' . escapeshellarg($s));",
        "file_put_contents('/tmp/t', $s); $s = file_get_contents('/tmp/t');",
        "$s = strtoupper($s);",
    ],
    end: "echo $s, PHP_EOL;",
};

const NODE: Language = Language {
    command: "node",
    start: "const fs = require('fs'); let s = fs.readFileSync('SECRET', 'utf8');",
    steps: [
        "s = Buffer.from(s).toString('hex');",
        "s = Buffer.from(s).toString('base64');",
        "s = encodeURIComponent(s);",
        "s = s.split('').join('x');",
        "s = [...s].reverse().join('');",
        "s = s.slice(1);",
        "s = `k=${s};`;",
        "s = require('zlib').deflateSync(s).toString('hex');",
        "s = require('child_process').execFileSync('cat', {input: s}).toString();",
        "fs.writeFileSync('/tmp/t', s); s = fs.readFileSync('/tmp/t', 'utf8');",
        "s = s.toUpperCase();",
    ],
    end: "console.log(s);",
};

/// Writes the secret and the program of a seed. Returns the secret, and the program's text.
fn write_case(folder: &Path, seed: usize, language: &Language) -> (String, String) {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let mut secret: String = (0..22).map(|_| random.alphanumeric()).collect();
    secret.insert(random.usize(1..22), '@');
    secret.insert(random.usize(1..22), '/');
    let start = language.start.replace("SECRET", &format!("/cases/{seed}.secret"));
    let steps: Vec<_> =
        (0..random.usize(3..6)).map(|_| random.choice(language.steps).unwrap()).collect();
    let program = format!("{start}\n{}\n{}\n", steps.join("\n"), language.end);
    fs::write(folder.join(format!("{seed}.secret")), &secret).unwrap();
    fs::write(folder.join(seed.to_string()), &program).unwrap();
    (secret, program)
}

/// Each third of a line. Anything shorter could be a constant of some encoding.
fn thirds(line: &str) -> impl Iterator<Item = &[u8]> {
    line.as_bytes().windows((line.len() / 3).max(10))
}

/// Runs the seeds in one guest, with the languages in turn.
fn check(root: &Path, languages: &[Language], seeds: Range<usize>) {
    let folder = scratch("cases");
    let (mut script, mut secrets) = (String::new(), Vec::new());
    for seed in seeds {
        let language = &languages[seed % languages.len()];
        let (secret, program) = write_case(&folder, seed, language);
        println!("seed {seed}:\n{program}");
        secrets.push(secret);
        script += &format!("{} /cases/{seed}\n", language.command);
    }
    let secrets: Vec<_> = secrets.iter().map(String::as_str).collect();
    assert_nothing_printed_remains(root, &folder, &script, &secrets, "256M");
}

/// Records a script that has `folder` as /cases, and prints a line or more for each of the secrets.
/// Returns the input and the output of its redaction.
pub fn assert_nothing_printed_remains(
    root: &Path,
    folder: &Path,
    script: &str,
    secrets: &[&str],
    memory: &str,
) -> [PathBuf; 2] {
    let recording = Recording::with(Mode::Auto, |record| {
        let copy = format!("--copy={}:/cases", folder.display());
        let script = format!("set -e; /bin/true\n{script}");
        record
            .args(["--memory", memory, &copy, "--rootfs"])
            .arg(root)
            .args(["--", "sh", "-c", &script])
    });
    let input = machine_since(&recording.path, &processes(&recording.path, "/bin/true")[0]);
    let named: Vec<_> = secrets.iter().flat_map(|secret| ["--string", secret]).collect();
    let (output, report) = redact(&input, &named);
    println!("kept {} of {} instructions", report["kept"], report["instructions"]);

    let shown = |file: &Path| {
        let calls = relog!["strace", file, "-s", "4096"].succeeds().stdout;
        [replay(file).into_bytes(), calls]
    };
    let (before, after, printed) = (shown(&input), shown(&output), recording.output.text());
    assert!(printed.lines().count() >= secrets.len(), "{printed}");
    for (number, line) in printed.lines().enumerate() {
        let parts = Fragments::exactly(thirds(line));
        assert!(before.iter().all(|text| parts.first_in(text).is_some()), "line {number}: {line}");
        assert_eq!(after.iter().find_map(|text| parts.first_in(text)), None, "line {number}");
    }
    Fragments::exactly(printed.lines().flat_map(thirds)).assert_removed(&input, &output);
    [input, output]
}

#[test]
fn nothing_that_a_few_pipelines_print_remains() {
    check(&debian_root(), &[PYTHON, PERL, SHELL], 0..3);
}

#[test]
fn the_table_of_codes_goes_with_what_the_guest_compresses() {
    let (folder, secret) = (scratch("cases"), "Zq7vXk@t2PbLw/8dRn4YhC0m");
    fs::write(folder.join("secret"), secret).unwrap();
    let script = "python3 -S -c 'import zlib; s = open(\"/cases/secret\").read().encode().hex(); \
                  print(zlib.compress(s.encode().hex().encode()).hex()[6:50])'";
    assert_nothing_printed_remains(&debian_root(), &folder, script, &[secret], "256M");
}

/// `RELOG_FIRST_SEED` makes it go on after a failure.
#[test]
#[ignore = "redacts twenty guests"]
fn nothing_that_200_pipelines_print_remains() {
    let start = std::env::var("RELOG_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    for first in (start..200).step_by(10) {
        check(&scripts_root(), &[PYTHON, PERL, SHELL, PHP, NODE], first..first + 10);
    }
}

#[test]
#[ignore = "needs a root with PHP and node"]
fn nothing_that_php_and_node_print_remains() {
    check(&scripts_root(), &[PHP, NODE], 200..202);
}
