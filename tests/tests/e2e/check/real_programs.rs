//! Debian's own builds, which are stripped and optimized.

use relog_tests::{Mode, Recording, WEB_RECORDING, debian_root, relog};

use super::assert_clean;

const SCRIPT: &str = r#"set -e; cd /tmp
    sqlite3 db "CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT, score REAL);
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3000)
        INSERT INTO t SELECT i, printf('name %x', i * 7919 % 1000), i / 3.0 FROM n;
        CREATE INDEX by_name ON t (name); DELETE FROM t WHERE id % 3 = 0; VACUUM;
        SELECT name, avg(score), json_group_array(id) FROM t GROUP BY name ORDER BY 2 LIMIT 3"
    head -c 300000 /usr/bin/perl >in
    xz -T2 -3 --block-size=50000 -c in >in.xz
    xz -T2 -dc in.xz | cmp - in"#;

#[test]
#[ignore = "checks a billion instructions"]
fn sqlite_and_xz_with_threads_raise_no_alarm() {
    let recording = Recording::with(Mode::Auto, |record| {
        record.arg("--rootfs").arg(debian_root()).args(["--", "sh", "-c", SCRIPT])
    });
    assert_clean(relog!["check", recording.path, "--process", "sqlite3", "--process", "xz"]);
}

#[test]
#[ignore = "records a web service"]
fn nginx_raises_no_false_alarm() {
    let check = relog!["check", WEB_RECORDING.path, "--process", "nginx"];
    let findings = check.arg("--json").arg("--sysroot").arg(debian_root()).output().json();
    // `nginx -s quit` returns from `main` without freeing its pool, and memcheck says so too.
    let [leak] = &findings.as_array().unwrap()[..] else { panic!("{findings:#}") };
    assert_eq!((&leak["kind"], &leak["bytes"]), (&"leak".into(), &1024.into()));
    assert_eq!(leak["frames"][2]["function"], "ngx_create_pool");
}
