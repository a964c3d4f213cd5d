#!/bin/sh
# The init of a small installed system's initramfs. It gets an address, waits for the power button,
# and leaves a word in its second partition.
/bin/busybox mount -t devtmpfs dev /dev
/bin/busybox mount -t proc proc /proc
# Each round loads the modules whose dependencies the round before has loaded.
for _ in 1 2 3 4; do
    for module in /modules/*; do insmod "$module" 2>/dev/null; done
done
cat /proc/cmdline
ip link set eth0 up
udhcpc -q -s /bin/true
echo "ready, after $(head -c 5 /dev/vda2)"
head -c 1 /dev/input/event0 >/dev/null
echo saved | dd of=/dev/vda2 conv=fsync
poweroff -f
