//! Kernels other than the default: their modules, their packages and their layouts.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Mutex,
};

use relog_images::{Cache, Kernel};
use relog_tests::{Mode, Recording, Run, busybox_tree, compile, release, relog, scratch, source};

use crate::processes;

/// A folder with the default kernel's virtio modules, less those whose names contain `lacking`.
fn virtio_modules_without(lacking: &str) -> PathBuf {
    let stock = Kernel::find_default(&Cache::from_environment().unwrap()).unwrap();
    let (folder, pattern) = (scratch("few-modules"), format!("*{lacking}*"));
    let wanted = ["(", "-name", "virtio*.ko*", "-o", "-name", "modules.builtin", ")", "!", "-name"];
    let files = Run::new("find").arg(stock.modules.unwrap()).args(wanted).arg(pattern).succeeds();
    for file in files.text().lines() {
        symlink(file, folder.join(Path::new(file).file_name().unwrap())).unwrap();
    }
    folder
}

#[test]
fn a_kernel_without_virtio_mmio_gets_its_devices_on_pci() {
    let folder = virtio_modules_without("mmio");
    let disk = folder.join("disk");
    fs::write(&disk, [b'x'; 4096]).unwrap();
    let script = "head -c 3 /dev/vda; echo written >/dev/vda; ls /sys/bus/pci/drivers/virtio-pci";
    let recording = Recording::with(Mode::Auto, |record| {
        record
            .arg("--modules")
            .arg(&folder)
            .arg("--disk")
            .arg(&disk)
            .args(["--", "sh", "-c", script])
    });
    let text = recording.output.text();
    assert!(text.starts_with("xxx0000:00:01.0\n0000:00:02.0\n0000:00:03.0\n"), "{text}");
    assert!(fs::read(disk).unwrap().starts_with(b"written\nxx"));
    recording.assert_replays();
}

#[test]
fn a_kernel_needs_no_entropy_driver_and_a_missing_file_system_is_named() {
    let folder = virtio_modules_without("rng");
    fs::write(folder.join("disk"), [0; 4096]).unwrap();
    relog!["run", "--modules", folder, "--disk", folder.join("disk")]
        .args(["--cmdline", "root=/dev/vda rootfstype=xfs", "--", "true"])
        .fails(125, "no driver for the root's file system, xfs");
}

#[test]
fn a_package_without_a_kernel_is_refused_and_not_cached() {
    let cache = Cache::at(scratch("no-kernel"));
    let left_behind = cache.path().join("packages/hostname");
    fs::create_dir_all(&left_behind).unwrap();
    let error = Kernel::from_package(&cache, "hostname").unwrap_err();
    assert_eq!(error.to_string(), "the package hostname holds no kernel");
    assert!(!left_behind.exists());
}

#[test]
#[ignore = "fetches Debian's generic kernel"]
fn the_generic_kernel_loads_the_file_system_of_a_root() {
    let kernel = Kernel::from_package(&Cache::from_environment().unwrap(), "linux-image-amd64");
    let root = scratch("root");
    fs::copy(compile("image/report"), root.join("report")).unwrap();
    let run = relog!["run", "--kernel", kernel.unwrap().image, "--rootfs", root, "--", "/report"];
    assert!(run.succeeds().text().starts_with("user 0:0"));
}

#[test]
#[ignore = "the smallest XFS has 300 MB"]
fn an_installed_system_may_be_on_xfs() {
    let disk = scratch("xfs").join("disk");
    fs::File::create(&disk).unwrap().set_len(300 << 20).unwrap();
    Run::new("/sbin/mkfs.xfs").arg(&disk).succeeds();
    let copy = format!("{}:/report", compile("image/report").display());
    let run = relog!["run", "--disk", disk, "--cmdline", "root=/dev/vda rootfstype=xfs"];
    assert!(run.args(["--copy", &copy, "--", "/report"]).succeeds().text().starts_with("user 0:0"));
}

/// Writes a configuration that gives apt this one source and lists of its own, and returns its path.
fn private_apt(folder: &Path, source: &str) -> PathBuf {
    fs::create_dir_all(folder.join("lists/partial")).unwrap();
    fs::write(folder.join("sources.list"), format!("deb {source}\n")).unwrap();
    let here = folder.display();
    let settings = format!(
        r#"Dir::Etc::SourceList "{here}/sources.list"; Dir::Etc::SourceParts "/dev/null";
           Dir::State::Lists "{here}/lists"; Dir::State::Status "/dev/null"; Dir::Cache "{here}";"#
    );
    fs::write(folder.join("apt.conf"), settings).unwrap();
    folder.join("apt.conf")
}

/// The repository has Ubuntu's names and dependencies, and the files of the default kernel.
#[test]
fn where_apt_lacks_debians_kernel_it_fetches_ubuntus_once() {
    let stock = Kernel::find_default(&Cache::from_environment().unwrap()).unwrap();
    let folder = scratch("ubuntu");
    Run::new("sh")
        .arg(source("guests/installed/ubuntu.sh"))
        .args([stock.image.clone(), virtio_modules_without("rng")])
        .arg(release(&stock))
        .within(&folder)
        .succeeds();
    let settings = private_apt(&folder, &format!("[trusted=yes] copy:{} ./", folder.display()));
    let root = busybox_tree("bin/hello", "echo hello");
    let run = || {
        let run = relog!["run", "--rootfs", root, "--", "/bin/hello"];
        let run = run.env("RUST_LOG", "relog_images=info");
        run.env("APT_CONFIG", &settings).env("XDG_CACHE_HOME", &folder).succeeds()
    };
    let (first, second) = (run(), run());
    assert!(first.stderr.contains("fetching linux-image-virtual"), "{first}");
    assert!(second.text() == "hello\n" && !second.stderr.contains("fetching"), "{second}");
}

/// A kernel from another of Debian's suites, on the host's mirror.
fn fetch(suite: &str, flavour: &str) -> Kernel {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let mirrors =
        Run::new("apt-get").args(["indextargets", "--format=$(REPO_URI)", "Label: Debian"]);
    let mirrors = mirrors.succeeds().text();
    let folder = Cache::from_environment().unwrap().path().join("test-suites").join(suite);
    let settings =
        private_apt(&folder, &format!("{} {suite} main", mirrors.lines().next().unwrap()));
    let (package, options) = (format!("linux-image-{flavour}"), ["-c".into(), settings.into()]);
    Kernel::from_package_with(&Cache::at(folder), &package, &options).unwrap()
}

macro_rules! follow {
    ($($test:ident: $suite:literal $flavour:literal $version:literal,)*) => {$(
        #[test]
        #[ignore = "fetches a kernel from one of Debian's suites"]
        fn $test() {
            let kernel = fetch($suite, $flavour);
            assert!(release(&kernel).starts_with($version), "{kernel:?}");
            is_followed(&kernel);
        }
    )*};
}

// 5.10 keeps mappings in a red-black tree. In 7, the packages are split, kallsyms count from
// themselves, and the stack has room for FRED.
follow! {
    follows_5_10_cloud: "bullseye" "cloud-amd64" "5.10.",
    follows_5_10_generic: "bullseye" "amd64" "5.10.",
    follows_6_1_cloud: "bookworm" "cloud-amd64" "6.1.",
    follows_6_1_generic: "bookworm" "amd64" "6.1.",
    follows_6_12_cloud: "trixie" "cloud-amd64" "6.12.",
    follows_6_12_generic: "trixie" "amd64" "6.12.",
    follows_6_12_rt: "trixie" "rt-amd64" "6.12.",
    follows_7_cloud: "unstable" "cloud-amd64" "7.",
    follows_7_generic: "unstable" "amd64" "7.",
}

/// `ps`, `strace`, a slice, and the core of a sleeping thread.
fn is_followed(kernel: &Kernel) {
    let recording = processes::record(kernel);
    processes::check_all(&recording);

    // A replay from a late checkpoint has only the kernel's stack to tell a sleeper's registers.
    let all = relog!["ps", recording.path, "--json"].json();
    let sleeper = all.as_array().unwrap().iter().find(|one| one["argv"][0] == "sleep").unwrap();
    let (pid, at) = (sleeper["pid"].to_string(), sleeper["end"].as_f64().unwrap() - 0.05);
    let slice = recording.stage(&["slice", "--process", &pid]);
    relog!["verify", slice].succeeds();
    let [found, watched] = [&recording.path, &slice].map(|file| {
        let core = scratch("core").join("core");
        relog!["core", file, "--process", pid, "--at", format!("{at:.6}"), "-o", core].succeeds();
        let gdb =
            Run::new("gdb").args(["-nx", "-batch", "-ex", "info registers rsp rbx rbp rdi", "-c"]);
        let text = gdb.arg(core).succeeds().text();
        text[text.find("rsp ").unwrap()..].to_owned()
    });
    assert_eq!(found, watched);
}
