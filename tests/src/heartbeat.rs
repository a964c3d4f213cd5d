//! A server with Heartbleed's bug, and its visitors.

use std::io::{Read, Write};
use std::path::PathBuf;

use crate::{Mode, Recording, Run, compile, connect, free_address, relog, scratch};

const USERS: usize = 200;

/// A recording of `guests/lineage/heartbeat.c`, which checks passwords against an SQLite database.
pub struct Heartbeat {
    /// The recording.
    pub recording: Recording,
    /// The host's copy of [`Self::DATABASE`].
    pub database: PathBuf,
    /// The ids of the three malicious connections, each with what it got.
    pub leaks: Vec<(usize, Vec<u8>)>,
}

impl Heartbeat {
    /// The database's path in the guest.
    pub const DATABASE: &str = "/srv/users.db";
    /// The guest's RAM in MiB.
    pub const MEMORY: u64 = 256;

    /// Records this many requests, each on a connection of its own.
    pub fn record(requests: usize) -> Self {
        let folder = scratch("heartbeat");
        let (database, path, address) =
            (folder.join("users.db"), folder.join("vm.rec"), free_address());
        Run::new("sqlite3")
            .arg(&database)
            .arg(format!(
                "create table users (id integer primary key, password text, card text);
                 insert into users select value, 'password-' || value, printf('card-%04d;', value)
                 from generate_series(1, {USERS})"
            ))
            .succeeds();
        let server = compile("lineage/heartbeat");
        let record = relog![
            "record",
            "-o",
            path,
            format!("--memory={}M", Self::MEMORY),
            "--copy",
            server,
            format!("--copy={}:{}", database.display(), Self::DATABASE),
            format!("--publish={address}:80"),
        ];
        let arguments = [Self::DATABASE, &requests.to_string()];
        let mut running = Mode::Auto.apply(record).arg("--").arg(server).args(arguments).spawn();
        running.wait_for("listening");

        let ask = |request: String| {
            let (mut stream, mut answer) = (connect(address), Vec::new());
            stream.write_all(request.as_bytes()).expect("the server reads");
            stream.read_to_end(&mut answer).expect("the server answers");
            answer
        };
        let mut leaks = Vec::new();
        for id in 1..=requests {
            let user = id * 7 % USERS + 1;
            match [requests / 7, requests / 2, requests - 20].iter().position(|&it| it == id) {
                Some(attack) => leaks.push((id, ask(format!("BEAT {} hat", 150 + 70 * attack)))),
                None if id % 10 == 0 => assert_eq!(ask("BEAT 4 bird".into()), b"bird"),
                None if id % 10 == 1 => assert_eq!(ask(format!("LOGIN {user} guess")), b"denied\n"),
                None => assert_eq!(ask(format!("LOGIN {user} password-{user}")), b"welcome\n"),
            }
        }
        running.send("\n");
        Self {
            recording: Recording { path, output: running.wait().with_status(0) },
            database,
            leaks,
        }
    }
}
