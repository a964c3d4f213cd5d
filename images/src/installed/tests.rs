use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::FileExt,
    process::Command,
};

use super::*;
use crate::find_program;

type Files = &'static [(&'static str, &'static str)];

/// The kernel's path, the initramfs and the command line, or the refusal.
fn start(partitions: &[Files]) -> String {
    let volumes: Vec<_> = (1..).zip(partitions).map(|(n, files)| Volume::of(n, files)).collect();
    match Installed::find(&volumes, &[]) {
        Ok(found) => summary(&found),
        Err(error) => error.to_string(),
    }
}

fn summary(found: &Installed) -> String {
    let initrd = String::from_utf8_lossy(&found.initrd);
    format!("{} [{initrd}] {}", found.kernel_path, found.options.join(" "))
}

const KERNELS: Files = &[
    ("/vmlinuz-6.9.0", ""),
    ("/vmlinuz-6.12.0", ""),
    ("/initrd.img-6.9.0", "old"),
    ("/initrd.img-6.12.0", "new"),
    ("/microcode", "mc"),
];

/// In the shape that grub-mkconfig gives it.
const GRUB: &str = r#"
# It's generated; { do not edit
if [ -s $prefix/grubenv ]; then
  load_env
fi
if [ "${next_entry}" ] ; then
   set default="${next_entry}"
else
   set default="${saved_entry}"
fi
set extra="a=1 b=2"
function gfxmode {
  if [ "${1}" = "keep" ]; then set handoff=vt.handoff=7; fi
}
menuentry 'Linux' --class os $menuentry_id_option 'simple' {
  if [ "${initrdfail}" = 1 ]; then
    linux ($root)/vmlinuz-6.12.0 root=PARTUUID=1-2 ro $extra $handoff osi="Windows 2020" \
      ds=nocloud\;h=x
    initrd /microcode /initrd.img-6.12.0
  else
    linux /vmlinuz-6.12.0 panic=-1
  fi
}
submenu 'Advanced options' $menuentry_id_option 'advanced' {
  menuentry 'Gone' { linux /vmlinuz-5.0 root=gone; }
  menuentry "Older" --id older { linux /vmlinuz-6.9.0 root=old; initrd /initrd.img-6.9.0; }
}
menuentry 'Firmware' { fwsetup }
"#;

#[test]
fn grub_starts_its_first_entry_or_the_saved_one() {
    assert_eq!(
        start(&[&[("/boot/grub/grub.cfg", GRUB)], KERNELS]),
        "/vmlinuz-6.12.0 [mc\0\0new] root=PARTUUID=1-2 ro a=1 b=2 \"osi=Windows 2020\" ds=nocloud;h=x"
    );
    let saved: [Files; 2] = [
        &[("/grub2/grub.cfg", GRUB), ("/grub2/grubenv", "# GRUB\nsaved_entry=1>older\n####")],
        &[("/EFI/os/grub.cfg", GRUB), ("/EFI/os/grubenv", "saved_entry=Advanced options>1\n")],
    ];
    for files in saved {
        assert_eq!(start(&[files, KERNELS]), "/vmlinuz-6.9.0 [old] root=old");
    }
    assert_eq!(
        start(&[&[("/grub/grub.cfg", GRUB), ("/grub/grubenv", "saved_entry=1>0")], KERNELS]),
        r#"its boot loader names "/vmlinuz-5.0", which it lacks"#
    );
}

#[test]
fn entries_in_files_serve_grub_and_systemd_boot() {
    const ENTRIES: Files = &[
        ("/loader/entries/id-0-rescue.conf", "linux /rescue"),
        (
            "/loader/entries/id-6.9.0.conf",
            "linux /vmlinuz-6.9.0\ninitrd /initrd.img-6.9.0 $tuned\noptions $kernelopts x",
        ),
        (
            "/loader/entries/id-6.12.0.conf",
            "title New\nlinux  /vmlinuz-6.12.0\noptions a\noptions b",
        ),
    ];
    const RED_HAT: Files = &[
        (
            "/grub2/grub.cfg",
            "set default=\"${saved_entry}\"\nset kernelopts=\"root=spare\"\nblscfg\n",
        ),
        ("/grub2/grubenv", "saved_entry=id-6.9.0\nkernelopts=root=UUID=7 ro\n"),
    ];
    assert_eq!(start(&[ENTRIES, KERNELS]), "/vmlinuz-6.12.0 [] a b");
    assert_eq!(start(&[ENTRIES, KERNELS, RED_HAT]), "/vmlinuz-6.9.0 [old] root=UUID=7 ro x");
}

#[test]
fn extlinux_counts_paths_from_its_folder() {
    const TEXT: &str =
        "DEFAULT menu.c32\nLABEL new\n LINUX /vmlinuz-6.12.0\nLABEL old\n MENU DEFAULT
        KERNEL ../vmlinuz-6.9.0\n APPEND initrd=../initrd.img-6.9.0 root=LABEL=/";
    let files: Files = &[("/syslinux/syslinux.cfg", TEXT)];
    assert_eq!(start(&[files, KERNELS]), "/vmlinuz-6.9.0 [old] root=LABEL=/");
}

#[test]
fn without_a_boot_loader_the_newest_kernel_starts_on_the_root() {
    let root: Files = &[("/sbin/init", "")];
    assert_eq!(start(&[KERNELS, root]), "/vmlinuz-6.12.0 [new] root=/dev/vda2 rw");
    assert_eq!(start(&[root]), "it holds no kernel");
}

#[test]
fn a_script_cannot_grow_without_bound() {
    for script in [format!("set a=x\n{}", "set a=$a$a\n".repeat(64)), "submenu a {\n".repeat(64)] {
        assert!(grub::menu(&script, "", |_| Ok(Vec::new())).is_err());
    }
}

/// One small disk for each file system that needs no more room, each with the same kernel.
fn disks(folder: &Path) -> [File; 2] {
    let tree = folder.join("tree");
    fs::create_dir_all(tree.join("boot")).unwrap();
    fs::write(tree.join("boot/vmlinuz-6.1.0"), "kernel").unwrap();
    fs::write(tree.join("boot/initramfs-6.1.0.img"), "files").unwrap();
    let disks = ["ext4", "fat"].map(|name| {
        let disk = File::create_new(folder.join(name)).unwrap();
        disk.set_len(256 << 10).unwrap();
        disk
    });
    let mut mkfs = Command::new(find_program("mkfs.ext4").unwrap());
    mkfs.args(["-qF", "-O", "^has_journal,^metadata_csum", "-d"])
        .arg(tree)
        .arg(folder.join("ext4"));
    assert!(mkfs.output().unwrap().status.success());

    fatfs::format_volume(&disks[1], fatfs::FormatVolumeOptions::new()).unwrap();
    let fat = fatfs::FileSystem::new(&disks[1], fatfs::FsOptions::new()).unwrap();
    let boot = fat.root_dir().create_dir("boot").unwrap();
    boot.create_file("vmlinuz-6.1.0").unwrap().write_all(b"kernel").unwrap();
    boot.create_file("initramfs-6.1.0.img").unwrap().write_all(b"files").unwrap();
    drop(boot);
    fat.unmount().unwrap();
    disks
}

#[test]
fn a_damaged_file_system_is_read_or_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for (name, disk) in ["ext4", "fat"].into_iter().zip(disks(folder.path())) {
        let path = folder.path().join(name);
        assert_eq!(summary(&Installed::open(&path).unwrap()), "/boot/vmlinuz-6.1.0 [files] rw");
        let sound = fs::read(&path).unwrap();
        let used: Vec<_> = (0..sound.len()).filter(|&at| !matches!(sound[at], 0 | 0xff)).collect();
        let mut refusals = 0;
        for _ in 0..1000 {
            let places = [(); 4].map(|()| used[random.usize(..used.len())] + random.usize(..2));
            for at in places {
                disk.write_all_at(&[[0, 0xff, random.u8(..)][random.usize(..3)]], at as u64)
                    .unwrap();
            }
            refusals += usize::from(Installed::open(&path).is_err());
            for at in places {
                disk.write_all_at(&sound[at..=at], at as u64).unwrap();
            }
        }
        assert!((1..1000).contains(&refusals), "{refusals} refusals of {name}");
    }
}
