//! A service as people have one: a container image with a volume and a database, which crashes.

use std::{
    fs,
    io::{ErrorKind, Write},
    net::TcpListener,
    path::Path,
    time::Duration,
};

use relog_tests::{
    OrdinaryUser, Run, Running, Signal, connect, debian_root_with, free_address, http_get, relog,
    scratch, source,
};
use serde_json::Value;

const SLOW: Duration = Duration::from_secs(1200);

/// Starts the host's PostgreSQL on a port of the loopback address, with a table of prices.
fn database(user: &OrdinaryUser, port: u16) -> Running {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("scripts/setup --postgres has run");
    let programs = versions.map(|version| version.unwrap().path()).max().unwrap().join("bin");
    let run = |program| user.run(programs.join(program)).env("PGPORT", port.to_string());
    run("initdb").args(["--no-sync", "--auth=trust", "--username=shop", "database"]).succeeds();
    let mut server = run("postgres").args(["-Ddatabase", "-h127.0.0.1", "-k", ""]).spawn();
    server.wait_for("ready to accept connections");
    let table = "CREATE TABLE items AS SELECT 'tea' AS name, 4711 AS price";
    run("psql").args(["-h127.0.0.1", "-Ushop", "postgres", "-c", table]).succeeds();
    server
}

fn list(verb: &str, file: &Path) -> Vec<Value> {
    serde_json::from_value(relog![verb, file, "--json"].limit(SLOW).json()).unwrap()
}

#[test]
#[ignore = "builds an image of Debian with gunicorn, and needs PostgreSQL"]
fn a_workers_crash_is_saved_and_replays_without_the_image_the_volume_and_the_database() {
    let user = OrdinaryUser::with_new_home();
    let (home, root) = (user.home(), debian_root_with("gunicorn,python3-psycopg2"));
    Run::new("sh").arg(source("guests/shop/build.sh")).arg(root).within(home).succeeds();
    user.run("sh").args(["-c", "mkdir data; printf euros >data/currency"]).succeeds();
    let (address, port) = (free_address(), free_address().port());
    let server = database(&user, port);
    let variables = format!("# The shop\r\nDATABASE=postgres://shop@10.0.2.2:{port}/postgres\r\n");
    fs::write(home.join("shop.env"), variables).unwrap();
    let forbidden = TcpListener::bind("127.0.0.1:0").unwrap();

    let options = format!(
        "record -o shop.rec --image image:shop --env-file shop.env --volume data:/data \
         --allow 10.0.2.2:{port} --publish {address}:8000 --keep-last 1m --save-on crash"
    );
    let mut recorder = user.relog().args(options.split(' ')).limit(SLOW).spawn();
    recorder.wait_for("Booting worker");
    for _ in 0..5 {
        assert_eq!(http_get(address, "/price/tea"), "4711 euros from user 33");
    }
    let knock = format!("/knock/{}", forbidden.local_addr().unwrap().port());
    assert_eq!(http_get(address, &knock), "Connection refused");
    let mut client = connect(address);
    client.write_all(b"GET /crash/16 HTTP/1.0\r\n\r\n").unwrap();
    recorder.wait_for("saved shop.rec.1: gunicorn (pid ");
    assert_eq!(http_get(address, "/price/tea"), "4711 euros from user 33");
    recorder.signal(Signal::TERM);
    recorder.wait().with_status(128 + 15);
    server.signal(Signal::INT);
    server.wait().with_status(0);

    forbidden.set_nonblocking(true).unwrap();
    assert_eq!(forbidden.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(fs::read_to_string(home.join("data/visits.log")).unwrap(), "tea\n".repeat(6));
    let window = scratch("shop").join("shop.rec");
    fs::copy(home.join("shop.rec.1"), &window).unwrap();
    drop(user);
    check_window(&window, port);
}

fn check_window(window: &Path, port: u16) {
    let replayed = relog!["replay", window].limit(SLOW).succeeds();
    assert!(replayed.text().contains(r#""GET /price/tea HTTP/1.0" 200"#), "{replayed}");
    let processes = list("ps", window);
    let worker = processes.iter().find(|process| process["status"] == 128 + 11).unwrap();
    let slice = window.with_file_name("worker.rec");
    let pid = worker["pid"].to_string();
    relog!["slice", window, "--process", pid, "--last=1s", "-o", slice].limit(SLOW).succeeds();
    relog!["verify", slice].succeeds();
    let stack = relog!["stack", slice].succeeds();
    assert!(stack.text().contains("crash at /srv/shop.py:"), "{stack}");

    // The page's replay answers for the other two.
    relog!["view", window, "-o", window.with_extension("html")].limit(SLOW).succeeds();
    assert!(list("files", window).iter().any(|event| event["path"] == "/data/visits.log"));
    let remote = format!("10.0.2.2:{port}");
    assert!(list("connections", window).iter().any(|it| it["remote"] == remote.as_str()));
}
