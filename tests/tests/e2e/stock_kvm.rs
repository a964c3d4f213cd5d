//! The KVM engine on stock `kvm_amd`, in a Debian kernel under QEMU's emulated SVM.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use relog_images::{Cache, FileCopy, Guest, Kernel};
use relog_tests::{Run, relog_binary, scratch};

use crate::exact::{ALL, assert_used_kvm, program, script};

const INIT: &str = r#"#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin XDG_CACHE_HOME=/tmp
mkdir -p /dev /proc /tmp; mount -t devtmpfs dev /dev; mount -t proc proc /proc
for name in irqbypass ccp kvm kvm-amd; do find /modules -name "$name.ko*" -exec insmod {} \; ; done
/relog record -o /tmp/vm.rec --accel kvm --memory 256M --kernel /vmlinux --modules /modules \
    --initrd /initrd --copy /programs:/bin -- sh -c "$(cat /script)" </dev/null
echo == info
/relog info /tmp/vm.rec --json
/relog verify /tmp/vm.rec && echo verified
reboot -f
"#;

#[test]
#[ignore = "takes many minutes, and needs qemu-system-x86"]
fn the_exact_programs_record_and_verify() {
    let cache = Cache::from_environment().unwrap();
    let kernel = Kernel::find_default(&cache).unwrap();
    let folder = scratch("stock-kvm");
    let write = |name: &str, content: &[u8]| {
        let path = folder.join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        path
    };
    let initrd = |copies| Guest { copies, ..Guest::default() }.prepare(&cache).unwrap().initrd;
    let files = [
        (write("init", INIT.as_bytes()), "/qemu-init"),
        (write("script", script().as_bytes()), "/script"),
        (write("inner", &initrd(Vec::new())), "/initrd"),
        (relog_binary(), "/relog"),
        (kernel.vmlinux, "/vmlinux"),
        (kernel.modules.unwrap(), "/modules"),
    ];
    let files = files.map(|(host, guest)| FileCopy { host, guest: guest.into() });
    let programs = ALL
        .iter()
        .map(|name| FileCopy { host: program(name), guest: format!("/programs/{name}").into() });
    let outer = write("outer", &initrd(files.into_iter().chain(programs).collect()));

    let output = Run::new("qemu-system-x86_64")
        .args(
            "-accel tcg -cpu max -m 2G -nic none -display none -serial stdio -no-reboot".split(' '),
        )
        .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off rdinit=/qemu-init"])
        .args(["-kernel".as_ref(), &*kernel.image, "-initrd".as_ref(), &*outer])
        .limit(Duration::from_secs(3600))
        .succeeds();
    let text = output.text().replace('\r', "");
    assert_eq!(text.matches("== 0\n").count(), ALL.len(), "{output}");
    assert!(text.contains("\nverified\n"), "{output}");
    let (_, rest) = text.split_once("\n== info\n").expect("the guest ran `relog info`");
    let info = serde_json::Deserializer::from_str(rest).into_iter().next().unwrap();
    assert_used_kvm(&info.unwrap_or_else(|error| panic!("{error} in {output}")));
}
