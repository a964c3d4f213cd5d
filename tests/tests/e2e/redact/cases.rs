//! Real programs with real kinds of secret.

use std::{
    fs,
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::LazyLock,
    thread,
    time::Duration,
};

use relog_tests::{Mode, Recording, Run, WebService, compile, connect, relog, scratch};

use super::{kept, machine_since, processes, redact, replay, search::Fragments, slice};

const PASSWORD: &str = "Vq7-tango-Lx2pR9";

/// Long enough for the guest to handle each piece of input by itself.
fn pause() {
    thread::sleep(Duration::from_millis(20));
}

/// Records root logging in at the console between two runs of `work`. Also returns the hashes.
fn log_in(work: &str) -> (Recording, [String; 2]) {
    let hash = |scheme, password| {
        Run::new("openssl").args(["passwd", scheme, password]).succeeds().text().trim().to_owned()
    };
    let hashes = [hash("-1", PASSWORD), hash("-6", "another")];
    let folder = scratch("login");
    let (shadow, path) = (folder.join("shadow"), folder.join("vm.rec"));
    let [root, nobody] = &hashes;
    fs::write(&shadow, format!("root:{root}:19000:0:99999:7:::\nnobody:{nobody}:19000::::::\n"))
        .unwrap();

    let copy = format!("--copy={}:/etc/shadow", shadow.display());
    let mut console = relog!["record", "-o", path, copy].spawn();
    console.wait_for("# ");
    console.send(format!("{work}; sh -c 'exec login root'; {work}; exit 0\r"));
    console.wait_for("Password: ");
    for key in PASSWORD.bytes().chain(*b"\r") {
        pause();
        console.send([key]);
    }
    console.wait_for("~ # ");
    console.send("echo welcome $((6 * 7)); exit\r");
    console.wait_for("welcome 42");
    (Recording { path, output: console.wait().with_status(0) }, hashes.map(|hash| hash[3..].into()))
}

static LOGIN: LazyLock<(Recording, [String; 2])> = LazyLock::new(|| log_in("true"));

fn assert_password_goes(input: &Path) -> PathBuf {
    let (output, report) = redact(input, &["--string", PASSWORD, "--preset", "shadow"]);
    Fragments::of([PASSWORD]).assert_removed(input, &output);
    Fragments::of(&LOGIN.1).assert_removed(input, &output);
    assert_eq!(report["processes"][0]["name"], "login");
    output
}

#[test]
fn a_typed_password_and_the_hashes_go_at_both_levels() {
    let (file, login) = (&LOGIN.0.path, processes(&LOGIN.0.path, "login").pop().unwrap());
    let machine = machine_since(file, &login);
    assert!(replay(&assert_password_goes(&machine)).contains("welcome 42"));
    assert_password_goes(&slice(&machine, &["--process", &login["pid"].to_string()]));
}

#[test]
#[ignore = "replays the boot a dozen times"]
fn a_typed_password_and_the_hashes_go_from_an_original() {
    assert!(replay(&assert_password_goes(&LOGIN.0.path)).contains("welcome 42"));
}

#[test]
#[ignore = "replays ten seconds of work several times"]
fn a_password_check_costs_a_ten_thousandth_of_ten_seconds() {
    let (recording, hashes) = log_in("timeout 5 sha256sum /dev/zero");
    let (output, report) = redact(&recording.path, &["--preset", "shadow"]);
    Fragments::of(hashes).assert_removed(&recording.path, &output);
    println!("kept {} of {} instructions", kept(&report), report["instructions"]);
    assert!(kept(&report) >= 0.9999, "{report}");
}

/// The private numbers of an RSA key, as DER has them and as limbs.
fn private_numbers(key: &Path) -> Vec<Vec<u8>> {
    let listing =
        Run::new("openssl").args(["rsa", "-noout", "-text", "-in"]).arg(key).succeeds().text();
    let private = &listing[listing.find("privateExponent:").unwrap()..];
    let mut numbers: Vec<Vec<u8>> = Vec::new();
    for line in private.lines() {
        match line.strip_prefix("    ") {
            Some(digits) => {
                let bytes =
                    digits.split_terminator(':').map(|hex| u8::from_str_radix(hex, 16).unwrap());
                numbers.last_mut().unwrap().extend(bytes);
            }
            None => numbers.push(Vec::new()),
        }
    }
    assert_eq!(numbers.len(), 6);
    numbers.iter().flat_map(|big| [big.clone(), big.iter().rev().copied().collect()]).collect()
}

/// Records signing and verifying, and redacts what `stage` makes of that.
fn assert_key_goes(stage: impl Fn(&Path) -> PathBuf) {
    let folder = scratch("key");
    let openssl = |line: &str| Run::new("openssl").args(line.split(' ')).within(&folder).succeeds();
    openssl("genrsa -out private.pem 1024");
    openssl("rsa -in private.pem -pubout -out public.pem");
    let recording = Recording::with(Mode::Auto, |record| {
        record
            .arg(format!("--copy={}:/sign", compile("secrets/sign").display()))
            .arg(format!("--copy={}:/keys", folder.display()))
            .args(["--", "/sign", "/keys/private.pem", "/keys/public.pem"])
    });
    assert_eq!(recording.output.text(), "signed\nverified\n");

    let key = folder.join("private.pem");
    let pem = fs::read_to_string(&key).unwrap();
    // The first four lines encode the public modulus.
    let lines =
        pem.lines().filter(|line| !line.starts_with('-')).skip(4).filter(|line| line.len() > 8);
    let fragments = Fragments::of(private_numbers(&key).into_iter().chain(lines.map(Vec::from)));
    let input = stage(&recording.path);
    let (output, report) = redact(&input, &["--preset", "pem", "--tainted"]);
    fragments.assert_removed(&input, &output);
    assert_eq!(replay(&output), "signed\nverified\n", "{report}");
    println!("kept {} of {} instructions", kept(&report), report["instructions"]);
}

#[test]
fn an_openssl_key_goes_from_a_process_and_the_verification_stays() {
    assert_key_goes(|file| slice(file, &["--process", "sign"]));
}

#[test]
#[ignore = "replays the boot a dozen times"]
fn an_openssl_key_goes_from_an_original_and_the_verification_stays() {
    assert_key_goes(Path::to_owned);
}

const TOKEN: &str = "c8Rk2Zp0Wm7Xv4Tq9Lb1Nd6Hs3Fy5GjA";

/// nginx, which gets a request with the token three bytes at a time.
static REQUEST: LazyLock<Recording> = LazyLock::new(|| {
    let service = WebService::record(|record| record);
    let mut stream = connect(service.address);
    let request = format!("GET /numbers.txt HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n\r\n");
    for piece in request.as_bytes().chunks(3) {
        stream.write_all(piece).unwrap();
        pause();
    }
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 200"));
    drop(stream);
    service.stop()
});

fn assert_token_goes(input: &Path) {
    let (output, report) = redact(input, &["--string", TOKEN]);
    Fragments::of([TOKEN]).assert_removed(input, &output);
    assert!(kept(&report) > 0.9, "{report}");

    let calls = |file: &Path| {
        let calls = relog!["strace", file, "--process", "nginx", "-s", "200", "--json"].json();
        let shown = |call: &serde_json::Value| {
            format!("{} {} {}", call["name"], call["args"], call["result"])
        };
        calls.as_array().unwrap().iter().map(shown).collect::<Vec<_>>()
    };
    let (before, after) = (calls(input), calls(&output));
    let received = |calls: &[String]| {
        let pieces =
            calls.iter().filter_map(|call| call.strip_prefix("\"recvfrom\" [")?.split('"').nth(1));
        pieces.filter(|piece| !piece.starts_with("0x")).collect::<String>()
    };
    assert!(received(&before).contains(TOKEN), "{before:#?}");
    assert_eq!(received(&after), received(&before).replace(TOKEN, &"*".repeat(TOKEN.len())));
    assert_eq!(after.len(), before.len());
    let file_reads = |calls: &[String]| {
        calls.iter().filter(|call| call.starts_with("\"pread64\"")).cloned().collect::<Vec<_>>()
    };
    assert_eq!(file_reads(&after), file_reads(&before));
    let size = |file: &Path| fs::metadata(file).unwrap().len();
    assert!(size(&output) <= size(input), "{} bytes from {}", size(&output), size(input));
}

#[test]
fn a_token_in_small_packets_goes_at_both_levels() {
    let machine = machine_since(&REQUEST.path, &processes(&REQUEST.path, "cat")[0]);
    assert_token_goes(&machine);
    assert_token_goes(&slice(&machine, &["--process", "nginx"]));
}

#[test]
#[ignore = "replays the boot several times"]
fn a_token_in_small_packets_goes_from_an_original() {
    assert_token_goes(&REQUEST.path);
}
