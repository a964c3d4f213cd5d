//! QEMU's record and replay, on the same kernel and root as relog's guests.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use relog_images::{Cache, FileCopy, Guest, Kernel};
use relog_tests::{Run, debian_root, scratch, source};

/// Runs /job on the root disk, with its output on the serial port.
const INIT: &str = "#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
for name in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_blk; do
    for module in /modules/*/$name.ko*; do [ ! -e $module ] || insmod $module; done
done
mkdir -p /dev; mount -t devtmpfs dev /dev
until [ -e /dev/vda ]; do sleep 0.01; done
mount -t ext4 -o noinit_itable /dev/vda /mnt
mount -t devtmpfs dev /mnt/dev; mount -t proc proc /mnt/proc
ip link set lo up
cp /tmp/* /mnt/tmp
chroot /mnt /bin/sh /tmp/job
reboot -f
";
/// The options that also save relog's guests time.
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=0 panic=-1 rdinit=/qemu-init mitigations=off \
                              init_on_alloc=0 cryptomgr.notests no_timer_check nowatchdog noresume \
                              initcall_blacklist=ftrace_check_for_weak_functions";

/// A guest for QEMU that runs one shell command.
pub struct QemuGuest {
    kernel: PathBuf,
    initrd: PathBuf,
    root: PathBuf,
}

impl QemuGuest {
    pub fn new(command: &str) -> Self {
        let cache = Cache::from_environment().expect("there is a cache");
        let kernel = Kernel::find_default(&cache).expect("there is a kernel");
        let drivers = kernel.modules.expect("it has modules").join("kernel/drivers");
        let folder = scratch("qemu");
        let write = |name: &str, content: &[u8]| {
            let path = folder.join(name);
            fs::write(&path, content).expect("a writable folder");
            fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).expect("our own file");
            path
        };
        let block = ["virtio_blk.ko", "virtio_blk.ko.xz"].map(|name| format!("block/{name}"));
        let modules = ["virtio".to_owned()].into_iter().chain(block);
        let modules = modules.map(|path| (drivers.join(&path), format!("/modules/{path}")));
        let files = [
            (write("init", INIT.as_bytes()), "/qemu-init".into()),
            (write("job", command.as_bytes()), "/tmp/job".into()),
            (source("workloads.sh"), "/tmp/workloads.sh".into()),
        ];
        let copies = modules.filter(|(host, _)| host.exists()).chain(files);
        let copies = copies.map(|(host, guest)| FileCopy { host, guest: guest.into() }).collect();
        let prepare = |guest: Guest| guest.prepare(&cache).expect("the guest can be built");
        let root = prepare(Guest { rootfs: Some(debian_root()), ..Guest::default() }).root_image;
        Self {
            kernel: kernel.image,
            initrd: write("initrd", &prepare(Guest { copies, ..Guest::default() }).initrd),
            root: root.expect("there is a root"),
        }
    }

    /// `action` is `record` or `replay`.
    pub fn run(&self, action: &str, log: &Path) -> Run {
        let (log, root) = (log.display(), self.root.display());
        Run::new("qemu-system-x86_64")
            .args("-accel tcg -cpu max -smp 1 -m 1G -nic none -display none".split(' '))
            .args(["-serial", "stdio", "-no-reboot", "-append", KERNEL_OPTIONS])
            .args(["-kernel".as_ref(), &*self.kernel, "-initrd".as_ref(), &*self.initrd])
            .args(["-icount", &format!("shift=1,rr={action},rrfile={log}")])
            .args(["-drive", &format!("file={root},format=raw,snapshot=on,if=none,id=d0")])
            .args(["-drive", "driver=blkreplay,if=none,image=d0,id=d"])
            .args(["-device", "virtio-blk-pci,drive=d"])
    }
}
