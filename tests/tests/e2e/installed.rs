//! Installed systems: `--boot`, `root=PARTUUID=` and the power button.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use relog_images::{Cache, Kernel};
use relog_tests::{
    Output, Run, Running, Signal, busybox_tree, debian_root_with, disk_image, relog, scratch,
    source,
};

const MIB: u64 = 1 << 20;
/// The first part of the partitions' ids, for a GPT and for an MBR.
const GPT: &str = "0b007000-0000-4000-8000-00000000000";
const MBR: &str = "0b007000";

/// A raw disk with a partition for each image, and a table of the kind that `id` belongs to.
fn partitioned(id: &str, images: &[&Path]) -> PathBuf {
    let disk = scratch("partitioned").join("disk.raw");
    let mut table =
        if id == GPT { "label: gpt\n".into() } else { format!("label: dos\nlabel-id: 0x{id}\n") };
    let mut start = 1;
    for (number, image) in (1..).zip(images) {
        let size = image.metadata().unwrap().len().div_ceil(MIB);
        let uuid = if id == GPT { format!(", uuid={id}{number}") } else { String::new() };
        table += &format!("start={start}MiB, size={size}MiB{uuid}\n");
        let files = [format!("if={}", image.display()), format!("of={}", disk.display())];
        Run::new("dd")
            .args(files)
            .args(["bs=1M", "conv=sparse"])
            .arg(format!("seek={start}"))
            .succeeds();
        start += size;
    }
    File::options().write(true).open(&disk).unwrap().set_len((start + 1) * MIB).unwrap();
    Run::new("/sbin/sfdisk")
        .args(["--quiet", "--no-tell-kernel"])
        .arg(&disk)
        .input(table)
        .succeeds();
    disk
}

/// Converts a disk with qemu-img, and removes it.
fn convert(disk: &Path, format: &str, options: &[&str]) -> PathBuf {
    let converted = disk.with_extension(format);
    Run::new("qemu-img")
        .args(["convert", "-O", format])
        .args(options)
        .args([disk, &converted])
        .succeeds();
    fs::remove_file(disk).unwrap();
    converted
}

/// A small ext4 image of a tree.
fn ext4(tree: &Path) -> PathBuf {
    let image = scratch("ext4").join("ext4");
    Run::new("/sbin/mkfs.ext4").args(["-q", "-d"]).args([tree, &image]).arg("8M").succeeds();
    image
}

fn ext4_with(files: &[(&str, &str)]) -> PathBuf {
    let tree = scratch("files");
    for (path, text) in files {
        fs::create_dir_all(tree.join(path).parent().unwrap()).unwrap();
        fs::write(tree.join(path), text).unwrap();
    }
    ext4(&tree)
}

/// Sends SIGTERM once the guest has printed `ready`, and expects it to power off by itself.
#[track_caller]
fn shut_down(mut recorder: Running, ready: &str) -> Output {
    recorder.wait_for(ready);
    recorder.signal(Signal::TERM);
    let output = recorder.wait().with_status(128 + 15);
    assert!(!output.stderr.contains("before it had shut down"), "{output}");
    output
}

/// The system begins to listen only after the signal, so the first press is lost.
#[test]
fn a_root_is_found_by_its_partition_and_a_signal_presses_the_power_button() {
    let init = "exec >/dev/hvc0; echo ready; sleep 0.5
        head -c 1 /dev/input/event0 >/dev/null; echo bye; poweroff -f";
    let disk = partitioned(MBR, &[&ext4_with(&[]), &ext4(&busybox_tree("sbin/init", init))]);
    let file = disk.with_file_name("vm.rec");
    let record = |partition| {
        relog!["record", "-o", file, "--disk", disk, "--stop-timeout", "1h"]
            .arg(format!("--cmdline=root=PARTUUID={MBR}-{partition}"))
    };
    record("03").fails(125, "no --disk has the partition of root=PARTUUID=0b007000-03");
    let output = shut_down(record("02").spawn(), "ready");
    assert!(output.text().contains("bye"), "{output}");
    assert_eq!(relog!["replay", file].succeeds().stdout, output.stdout);
}

/// An XFS for /boot, as Red Hat's systems have it, with the default kernel and a small initramfs.
fn boot_partition() -> PathBuf {
    let kernel = Kernel::find_default(&Cache::from_environment().unwrap()).unwrap();
    let tree =
        busybox_tree("init", &fs::read_to_string(source("guests/installed/initramfs.sh")).unwrap());
    symlink("busybox", tree.join("bin/true")).unwrap();
    let folder = scratch("boot");
    let pack = r#"mkdir modules
        for name in virtio virtio_ring 'virtio_pci*' virtio_blk virtio_net '*failover' button evdev; do
            find "$0" -name "$name.ko*" -exec cp {} modules \;
        done
        find . | bin/busybox cpio -o -H newc >"$1/initramfs""#;
    Run::new("sh")
        .args(["-ec", pack])
        .arg(kernel.modules.unwrap())
        .arg(&folder)
        .within(&tree)
        .succeeds();

    symlink(&kernel.image, folder.join("vmlinuz")).unwrap();
    let entry = "linux /vmlinuz-1\ninitrd /initramfs-1.img\noptions console=tty0 from=the-loader\n";
    fs::write(folder.join("entry"), entry).unwrap();
    fs::write(folder.join("grub.cfg"), "blscfg\n").unwrap();
    let files = "none\n0 0\nd--755 0 0
        vmlinuz-1 ---644 0 0 vmlinuz\ninitramfs-1.img ---644 0 0 initramfs
        grub2 d--755 0 0\ngrub.cfg ---644 0 0 grub.cfg\n$
        loader d--755 0 0\nentries d--755 0 0\n1.conf ---644 0 0 entry\n$\n$\n$\n";
    fs::write(folder.join("files"), files).unwrap();
    File::create(folder.join("xfs")).unwrap().set_len(300 * MIB).unwrap();
    Run::new("/sbin/mkfs.xfs").args(["-p", "files", "xfs"]).within(&folder).succeeds();
    folder.join("xfs")
}

#[test]
fn a_qcow2_boots_its_own_kernel_gets_an_address_and_keeps_its_writes_unless_told_not_to() {
    let data = scratch("data").join("data");
    fs::write(&data, "fresh").unwrap();
    let disk = convert(&partitioned(GPT, &[&boot_partition(), &data]), "qcow2", &["-c"]);
    let file = disk.with_file_name("vm.rec");

    let before = fs::read(&disk).unwrap();
    let run = relog!["run", "--boot", format!("{}:ro", disk.display()), "--stop-timeout", "1h"];
    shut_down(run.spawn(), "ready, after fresh");
    assert!(fs::read(&disk).unwrap() == before);

    let record = relog!["record", "-o", file, "--boot", disk, "--cmdline", "from=the-user"];
    let output = shut_down(record.args(["--stop-timeout", "1h"]).spawn(), "ready, after fresh");
    for expected in [" from=the-loader from=the-user", "lease of 10.0.2.15 obtained"] {
        assert!(output.text().contains(expected), "{output}");
    }
    Run::new("qemu-img").arg("check").arg(&disk).succeeds();
    let mut word = [0; 5];
    File::open(convert(&disk, "raw", &[])).unwrap().read_exact_at(&mut word, 301 * MIB).unwrap();
    assert_eq!(&word, b"saved");
    assert_eq!(relog!["replay", file].succeeds().stdout, output.stdout);
}

#[test]
fn a_disk_that_cannot_boot_gets_one_message() {
    let changed = |disk: PathBuf, change: &dyn Fn(&File)| {
        change(&File::options().write(true).open(&disk).unwrap());
        disk
    };
    let empty = ext4_with(&[]);
    let btrfs = changed(ext4_with(&[]), &|file| file.write_all_at(b"_BHRfS_M", 0x1_0040).unwrap());
    let overlay = empty.with_file_name("overlay.qcow2");
    Run::new("qemu-img")
        .args(["create", "-f", "qcow2", "-F", "raw", "-b"])
        .args([&empty, &overlay])
        .succeeds();
    let grub = "menuentry a { linux /gone\x1b; }";
    let cases = [
        (empty.with_file_name("missing"), "No such file"),
        (scratch("folder"), "neither a file nor a block device"),
        (source("guests/installed/initramfs.sh"), "it holds no ext2, ext3, ext4, XFS or FAT"),
        (overlay, "keeps data in another file"),
        (partitioned(MBR, &[&empty, &btrfs]), "no kernel; partition 2 is unreadable: it is btrfs"),
        (changed(partitioned(GPT, &[&empty]), &|file| file.set_len(4 * MIB).unwrap()), "cut short"),
        (
            changed(partitioned(GPT, &[&empty]), &|file| file.write_all_at(b"x", 1030).unwrap()),
            "its partition table is unreadable",
        ),
        (ext4_with(&[("boot/grub/grub.cfg", grub)]), r#"names "/gone\u{1b}", which it lacks"#),
        (ext4_with(&[("boot/vmlinuz-1", "text")]), r#""/boot/vmlinuz-1" is not an x86-64 Linux"#),
    ];
    let file = empty.with_file_name("vm.rec");
    for (disk, reason) in cases {
        let refusal = relog!["record", "-o", file, "--boot", format!("{}:ro", disk.display())];
        let refusal = refusal.fails(125, reason);
        assert!(refusal.stderr.contains(disk.to_str().unwrap()), "{refusal}");
        assert!(refusal.stderr.lines().count() == 1 && !file.exists(), "{refusal}");
    }
    relog!["run", "--boot", empty, "--", "true"].fails(125, "cannot be used with");
}

/// A qcow2 with Debian's generic kernel, its initramfs, systemd and cloud-init, and these files.
fn debian(options: &str, files: &[(&str, &str)]) -> PathBuf {
    let packages = "systemd-sysv,udev,dbus,zstd,linux-image-amd64,cloud-init,ifupdown";
    let root = disk_image(&debian_root_with(packages));
    let only_seed = ("/etc/cloud/cloud.cfg.d/99.cfg", "datasource_list: [NoCloud, None]\n");
    for (path, text) in files.iter().chain([&only_seed]) {
        fs::write(root.with_file_name("file"), text).unwrap();
        let debugfs = Run::new("/sbin/debugfs").args(["-w", "-R", &format!("write file {path}")]);
        debugfs.arg(&root).within(root.parent().unwrap()).succeeds();
    }
    let grub = format!(
        "menuentry Debian {{\n linux /vmlinuz root=PARTUUID={GPT}2 rw {options}\n initrd /initrd.img\n}}\n"
    );
    let disk = partitioned(GPT, &[&ext4_with(&[("grub/grub.cfg", &grub)]), &root]);
    fs::remove_file(root).unwrap();
    convert(&disk, "qcow2", &[])
}

const SLOW: Duration = Duration::from_secs(1200);

#[test]
#[ignore = "builds and boots a whole Debian system"]
fn debian_boots_from_a_qcow2_gets_its_address_and_shuts_down() {
    let report = "[Unit]\nAfter=systemd-logind.service\n[Service]\nStandardOutput=tty
        ExecStart=sh -c '/lib/systemd/systemd-networkd-wait-online; hostname -I; echo ready'\n";
    let files = [
        (
            "/etc/systemd/network/all.network",
            "[Match]\nType=ether\n[Network]\nDHCP=ipv4\nLinkLocalAddressing=no\n",
        ),
        ("/etc/systemd/system/report.service", report),
    ];
    let disk =
        debian("systemd.wants=systemd-networkd.service systemd.wants=report.service", &files);
    let file = disk.with_file_name("vm.rec");
    let record = relog!["record", "-o", file, "--boot", disk, "--stop-timeout", "10m"];
    let output = shut_down(record.limit(SLOW).spawn(), "ready");
    assert!(output.text().contains("10.0.2.15"), "{output}");
    Run::new("qemu-img").arg("check").arg(&disk).succeeds();
    fs::remove_file(disk).unwrap();

    relog!["verify", file].limit(SLOW).succeeds();
    assert!(relog!["ps", file].limit(SLOW).succeeds().text().contains("systemd-logind"));
}

#[test]
#[ignore = "builds and boots a whole Debian system"]
fn cloud_init_finds_its_seed_on_another_disk() {
    let folder = scratch("seed");
    let report =
        "#cloud-config\nruncmd:\n- echo $(hostname) at $(hostname -I) is ready >/dev/console\n";
    fs::write(folder.join("user-data"), report).unwrap();
    fs::write(folder.join("meta-data"), "instance-id: one\nlocal-hostname: seeded\n").unwrap();
    let files = ["-o", "seed.iso", "user-data", "meta-data"];
    Run::new("genisoimage")
        .args(["-V", "cidata", "-r", "-J"])
        .args(files)
        .within(&folder)
        .succeeds();

    let disk = debian("", &[]);
    let run = relog!["run", "--boot", disk, "--disk", "seed.iso:ro", "--stop-timeout", "10m"];
    let output = shut_down(run.within(&folder).limit(SLOW).spawn(), " is ready");
    assert!(output.text().contains("seeded at 10.0.2.15"), "{output}");
    fs::remove_file(disk).unwrap();
}
