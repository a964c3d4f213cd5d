//! A small production system: Debian on a writable disk, with nginx and a Perl CGI script that keeps
//! its data in SQLite. Its files are in `guests/web`.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::LazyLock,
    thread,
};

use crate::{Recording, Run, Running, debian_root, free_address, http_get, relog, scratch, source};

/// The names that [`WEB_RECORDING`]'s client signs in with, one CGI process each.
pub const WEB_VISITORS: [&str; 4] = ["alder", "birch", "cedar", "damson"];

/// The service under a short load. Its client and its disk image are gone.
///
/// The third process named `nginx` is the worker, and the CGI processes are named `visit.cgi`.
pub static WEB_RECORDING: LazyLock<Recording> = LazyLock::new(|| {
    let service = WebService::record(|record| record);
    thread::scope(|scope| {
        scope.spawn(|| service.load(8, 30));
        for (number, name) in (1..).zip(WEB_VISITORS) {
            assert_eq!(service.visit(name), format!("visit {number} by {name}\n"));
        }
    });
    service.stop()
});

/// A raw ext4 image of 2 GiB with the files of `tree`, alone in a scratch folder.
pub fn disk_image(tree: &Path) -> PathBuf {
    let image = scratch("disk").join("disk.raw");
    Run::new("/sbin/mkfs.ext4").args(["-q", "-d"]).args([tree, &image]).arg("2G").succeeds();
    image
}

/// The service while it is being recorded.
pub struct WebService {
    /// Where it is published.
    pub address: SocketAddr,
    /// The recorder.
    pub recorder: Running,
    /// The recording.
    pub path: PathBuf,
    image: PathBuf,
}

impl WebService {
    /// Boots the service and waits until it serves. `options` adds to `relog record`.
    pub fn record(options: impl FnOnce(Run) -> Run) -> Self {
        Self::record_after(None, options)
    }

    /// Like [`Self::record`], with a shell command that runs before the service starts.
    pub fn record_after(command: Option<&str>, options: impl FnOnce(Run) -> Run) -> Self {
        let (address, image) = (free_address(), disk_image(&debian_root()));
        let path = scratch("web").join("vm.rec");
        let record = relog!["record", "-o", path, "--disk", image, "--cmdline", "root=/dev/vda"]
            .arg(format!("--publish={address}:80"))
            .arg(format!("--copy={}:/srv/web", source("guests/web").display()));
        let mut recorder = options(record).args(["--", "/srv/web/serve.sh"]).args(command).spawn();
        recorder.wait_for("serving");
        Self { address, recorder, path, image }
    }

    /// Runs the CGI script, which stores `name` in the database, and returns its answer.
    pub fn visit(&self, name: &str) -> String {
        http_get(self.address, &format!("/visit?{name}"))
    }

    /// Has `clients` at once fetch a 100 KB file `requests` times each, and checks every byte.
    pub fn load(&self, clients: usize, requests: usize) {
        let expected: String = (1..=20000).map(|number| format!("{number}\n")).collect();
        let fetch = || assert!(http_get(self.address, "/numbers.txt") == expected);
        thread::scope(|scope| {
            for _ in 0..clients {
                scope.spawn(|| (0..requests).for_each(|_| fetch()));
            }
        });
    }

    /// Shuts the service down, which prints its database, and deletes its disk image.
    pub fn stop(self) -> Recording {
        let output = self.recorder.wait().with_status(0);
        fs::remove_file(self.image).expect("the image is ours");
        Recording { path: self.path, output }
    }
}
