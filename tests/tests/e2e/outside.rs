//! Test suites that others wrote give their native results, and their recordings verify and slice.
//!
//! These are long tests: `cargo test --test e2e outside:: -- --ignored`.

use std::time::Duration;

use relog_tests::{Mode, Recording, chroot, debian_root_with, relog, scratch};

const PACKAGES: &str = "stress-ng,python3,libpython3.11-testsuite,nodejs";
const LIMIT: Duration = Duration::from_secs(3 * 3600);

/// Compares a script's output natively, recorded and replayed, then slices out one of its processes.
fn check(script: &str, process: &str) -> String {
    let root = debian_root_with(PACKAGES);
    let script = format!("cd /tmp; export HOME=/tmp PYTHONDONTWRITEBYTECODE=1\n{script}");
    let native = chroot(&root, &scratch("tmp"), &script).limit(LIMIT).succeeds().text();
    let recording = Recording::with(Mode::Auto, |record| {
        record
            .arg("--rootfs")
            .arg(&root)
            .args(crate::vcpus::from_environment())
            .args(["--memory=2G", "--", "sh", "-c", &script])
            .limit(LIMIT)
    });
    assert_eq!(recording.output.text(), native);
    assert_eq!(relog!["replay", recording.path].limit(LIMIT).succeeds().text(), native);

    let slice = scratch("slice").join("slice.rec");
    relog!["slice", recording.path, "--process", process, "-o", slice].limit(LIMIT).succeeds();
    relog!["verify", slice].limit(LIMIT).succeeds();
    native
}

#[test]
#[ignore = "takes minutes"]
fn stress_ng() {
    let stressors = [
        "cpu 1 --cpu-method all --cpu-ops 200",
        "vm 1 --vm-bytes 16M --vm-method all --vm-ops 20000",
        "signal 1 --signal-ops 20000",
        "futex 1 --futex-ops 2000",
        "mmap 1 --mmap-bytes 4M --mmap-ops 20",
        "fork 1 --fork-ops 500",
    ];
    let runs = stressors.map(|options| format!("stress-ng --verify --{options} >&2; echo $?"));
    assert_eq!(check(&runs.join("\n"), "stress-ng-signa"), "0\n".repeat(stressors.len()));
}

#[test]
#[ignore = "takes minutes"]
fn cpython() {
    const SUITES: &str = "array base64 bigaddrspace binascii bisect bool bytes cmath collections \
        complex contextlib copy ctypes csv deque dict exceptions faulthandler fcntl float fork1 \
        fractions functools gc generators hashlib heapq hmac int itertools json list long lzma \
        marshal math memoryview mmap operator pow queue random re select set sort \
        statistics string struct thread time tuple unicode zlib";
    // Of each suite, the number of tests that ran and the verdict.
    let script = format!(
        "for suite in {SUITES}; do
             echo $suite $(python3 -m unittest test.test_$suite 2>&1 |
                 sed -En 's/^(Ran [0-9]+).*/\\1/p; /^(OK|FAILED)/p')
         done
         ln -s /usr/bin/python3 sample; ./sample -m unittest test.test_thread test.test_struct 2>&1 | grep ^OK"
    );
    let results = check(&script, "sample");
    println!("{results}");
    assert!(results.matches(" OK").count() > 50, "{results}");
}

#[test]
#[ignore = "takes minutes"]
fn node() {
    // The types change halfway, so the JIT compiles, gives up and compiles again.
    let script = r#"node -e '
        const mix = (a, b) => a * 31 + b;
        const words = new Map();
        let sum = 0;
        for (let i = 0; i < 5e6; i++) {
            sum = mix(sum, i < 2.5e6 ? i : Math.sqrt(i)) % 1000003;
            if (i % 50 == 0) words.set(sum.toString(36).replace(/[0-9.]+/g, "-"), [i, sum]);
        }
        const text = JSON.stringify([...words].sort());
        console.log(sum, require("crypto").createHash("sha256").update(text).digest("hex"))'"#;
    assert!(check(script, "node").len() > 64);
}
