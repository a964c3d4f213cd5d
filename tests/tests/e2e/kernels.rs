//! Kernels other than the default: their modules, their packages and their layouts.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use relog_images::{Cache, Kernel};
use relog_tests::{Mode, Recording, Run, compile, relog, scratch};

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

/// Makes apt, and so relog's default kernel, that of Debian's unstable suite on the host's mirror.
fn with_unstable_suite(run: Run) -> Run {
    let folder = scratch("unstable");
    let mirrors =
        Run::new("apt-get").args(["indextargets", "--format=$(REPO_URI)", "Label: Debian"]);
    let mirrors = mirrors.succeeds().text();
    let source = format!("deb {} unstable main\n", mirrors.lines().next().unwrap());
    fs::write(folder.join("sources.list"), source).unwrap();
    fs::create_dir_all(folder.join("lists/partial")).unwrap();
    let here = folder.display();
    let settings = format!(
        r#"Dir::Etc::SourceList "{here}/sources.list"; Dir::Etc::SourceParts "/dev/null";
           Dir::State::Lists "{here}/lists"; Dir::State::Status "/dev/null"; Dir::Cache "{here}";"#
    );
    fs::write(folder.join("apt.conf"), settings).unwrap();
    Run::new("apt-get").arg("update").env("APT_CONFIG", folder.join("apt.conf")).succeeds();
    run.env("APT_CONFIG", folder.join("apt.conf")).env("XDG_CACHE_HOME", folder)
}

/// Its packages are split, its kallsyms count from themselves, and it is built with FRED.
#[test]
#[ignore = "fetches the package lists and the kernel of Debian's unstable suite"]
fn the_newest_kernel_is_fetched_and_followed() {
    let recording =
        Recording::with(Mode::Auto, |run| processes::workload(with_unstable_suite(run)));
    processes::check_all(&recording);

    // A replay from a late checkpoint has only the kernel's stack to tell a sleeper's registers.
    let all = relog!["ps", recording.path, "--json"].json();
    let sleeper = all.as_array().unwrap().iter().find(|one| one["argv"][0] == "sleep").unwrap();
    let (pid, at) = (sleeper["pid"].to_string(), sleeper["end"].as_f64().unwrap() - 0.05);
    let slice = recording.stage(&["slice", "--process", &pid]);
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
