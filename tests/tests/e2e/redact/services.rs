//! Secrets that pass through databases, runtimes and protocols.
//!
//! Each script reads /cases/secret and prints lines that are made from it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use data_encoding::BASE64;
use relog_tests::{Run, debian_root, scratch, workloads::Suite};

use super::{pipelines::assert_nothing_printed_remains, search::Fragments};

const SECRET: &str = "Wd5Kq8ZrT3xNv7Hc2LmB9fYs";
/// Gives a secret a form that no search recognises.
const TURN: &str = "turn() { tr A-Za-z N-ZA-Mn-za-m; }";

const SQLITE: &str = r#"
    sqlite3 db "CREATE TABLE t(x); CREATE INDEX i ON t(x); INSERT INTO t VALUES ('$(cat secret)')"
    sqlite3 db 'SELECT x FROM t' | turn"#;

const BASIC_AUTH: &str = "cat credentials; base64 -d credentials | cut -d: -f2 | turn";

/// GNU gzip and zlib each unpack a short text, with the fixed code, and a long one with a code of its own.
const GZIP_BODIES: &str = r#"
    zlib() { python3 -S -c 'import sys, zlib; print(zlib.decompress(open(sys.argv[1], "rb").read(), 31).decode())' $1; }
    { gunzip <0.gz; echo; } | turn; gunzip <1.gz | tail -n1 | turn; echo
    zlib 2.gz | turn; zlib 3.gz | tail -n1 | turn"#;

const TLS_BODY: &str = r#"
    key='-nocert -psk 1a2b3c4d -quiet'
    sleep 60 | openssl s_server $key -accept 127.0.0.1:4433 -naccept 1 >received &
    until { cat secret; echo; } | openssl s_client -psk 1a2b3c4d -connect 127.0.0.1:4433 >/dev/null 2>&1
    do sleep 0.2; done
    until [ -s received ]; do sleep 0.2; done
    turn <received"#;

const REDIS: &str = r#"
    start() { redis-server --bind 127.0.0.1 >log & until redis-cli ping >/dev/null 2>&1; do sleep 0.2; done; }
    start; redis-cli -x set key <secret >/dev/null; redis-cli shutdown save; wait
    start; redis-cli get key | turn"#;

const JAVA: &str = r#"
    java -Xmx128m -Xshare:auto -XX:+UseSerialGC -XX:TieredStopAtLevel=1 Digest.java"#;

const DIGEST: &str = r#"
    import java.nio.file.*;
    import java.security.MessageDigest;
    import java.util.HexFormat;

    public class Digest {
        public static void main(String[] arguments) throws Exception {
            var secret = Files.readString(Path.of("secret"));
            System.out.println(String.join("x", secret.split("")));
            var digest = MessageDigest.getInstance("SHA-256").digest(secret.getBytes());
            System.out.println(HexFormat.of().formatHex(digest));
        }
    }"#;

/// Prints the stored key and the server key.
const SCRAM: &str = r#"
    PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; chmod a+rwx . secret
    as="setpriv --reuid postgres --regid postgres --clear-groups"
    $as initdb -N -A scram-sha-256 --pwfile secret data >/dev/null
    $as pg_ctl -D data -l log -o '-k /tmp -c dynamic_shared_memory_type=sysv' -w start >/dev/null
    PGPASSWORD=$(cat secret) psql -h 127.0.0.1 -U postgres -Atc \
        "SELECT split_part(rolpassword, '\$', 3) FROM pg_authid WHERE rolname = 'postgres'""#;

/// Runs a script in /cases, with the files that `prepare` has put there. Returns the input and the
/// output of its redaction.
fn check(root: &Path, script: &str, prepare: impl FnOnce(&Path)) -> [PathBuf; 2] {
    let folder = scratch("cases");
    prepare(&folder);
    let script = format!("cd /cases; {TURN}\n{script}");
    assert_nothing_printed_remains(root, &folder, &script, &[SECRET], "512M")
}

fn write_secret(folder: &Path) {
    fs::write(folder.join("secret"), SECRET).unwrap();
}

#[test]
#[ignore = "records and redacts a guest"]
fn a_secret_goes_from_sqlite_and_from_a_tls_connection() {
    check(&debian_root(), &[SQLITE, TLS_BODY].concat(), write_secret);
}

#[test]
#[ignore = "records and redacts a guest"]
fn basic_auth_goes() {
    check(&debian_root(), BASIC_AUTH, |folder| {
        let credentials = BASE64.encode(format!("me:{SECRET}\n").as_bytes());
        fs::write(folder.join("credentials"), credentials + "\n").unwrap();
    });
}

#[test]
fn a_secret_that_arrives_in_gzip_goes_from_the_packed_bytes() {
    const TRAILER: usize = 8;
    let list: String = (0..300).map(|number| format!("item {}\n", number * 7919 % 1000)).collect();
    // What comes first shifts the bits of the secret, so no two bodies have the same bytes for it.
    let bodies = ["", &list, "\u{e9}", &list[..list.len() / 2]]
        .map(|start| Run::new("gzip").input(format!("{start}{SECRET}")).succeeds().stdout);
    let [input, output] = check(&debian_root(), GZIP_BODIES, |folder| {
        for (number, body) in bodies.iter().enumerate() {
            fs::write(folder.join(format!("{number}.gz")), body).unwrap();
        }
    });
    for body in &bodies {
        let packed_secret = &body[..body.len() - TRAILER].last_chunk::<24>().unwrap()[..];
        Fragments::exactly(packed_secret.windows(8)).assert_removed(&input, &output);
    }
}

#[test]
#[ignore = "needs the root of the services"]
fn a_secret_goes_from_redis_and_its_dump() {
    check(&Suite::Services.root(), REDIS, write_secret);
}

#[test]
#[ignore = "needs the root of the services"]
fn a_secret_and_its_hash_go_from_java() {
    check(&Suite::Services.root(), JAVA, |folder| {
        write_secret(folder);
        fs::write(folder.join("Digest.java"), DIGEST).unwrap();
    });
}

#[test]
#[ignore = "needs the root of the services"]
fn the_scram_keys_of_a_password_go_from_postgresql() {
    check(&Suite::Services.root(), SCRAM, write_secret);
}
