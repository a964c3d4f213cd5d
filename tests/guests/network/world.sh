#!/bin/sh
# world.sh PEER COMMAND...: runs COMMAND on a host, 192.0.2.1, whose whole world is one more host,
# 192.0.2.2. Both run PEER, which logs to near.log and far.log in the current folder.
# Run it in network, mount and pid namespaces of its own.
set -eu
peer=$1
shift

# Only the name server of PEER can be asked: no cache or daemon of the real host is left in reach.
mount -t tmpfs tmpfs /run
settings=$(readlink -m /etc/resolv.conf)
[ -e "$settings" ] || install -D /dev/null "$settings"
echo 'nameserver 127.0.0.1' >resolv.conf
echo 'hosts: dns' >nsswitch.conf
mount --bind resolv.conf "$settings"
mount --bind nsswitch.conf /etc/nsswitch.conf

touch /run/far
unshare --net=/run/far true
ip link set lo up
ip link add name near type veth peer name far netns /run/far
ip address add 192.0.2.1/24 dev near
ip link set dev near up
nsenter --net=/run/far sh -c 'ip address add 192.0.2.2/24 dev far && ip link set dev far up'

"$peer" >near.log 2>&1
nsenter --net=/run/far "$peer" >far.log 2>&1
exec "$@"
