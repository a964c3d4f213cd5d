#!/bin/sh
# tap.sh RELOG FILE: records a guest that pings the host through a tap device.
# Run it in a network namespace of its own.
set -eu
ip tuntap add dev tap0 mode tap
ip address add 192.0.2.1/24 dev tap0
ip link set tap0 up
exec "$1" record -o "$2" --tap tap0 -- sh -c '
    ip address add 192.0.2.2/24 dev eth0 && ping -A -c 3 -s 4000 192.0.2.1'
