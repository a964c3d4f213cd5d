#!/bin/sh
# Builds the tests' images in the current folder, without root, around the program $1.
set -eu
umask 022

# Appends files of a folder to its archive, with an owner, a group and a mode.
pack() {
    folder=$1 owner=$2 group=$3 mode=$4
    shift 4
    tar --append --file "$folder.tar" --directory "$folder" --mtime @1000000000 --numeric-owner \
        --owner "$owner" --group "$group" --mode "$mode" --no-recursion "$@"
}

mkdir -p lower/etc lower/opt lower/srv lower/emptied upper/srv upper/emptied
cp "$1" lower/opt/report
printf 'root:x:0:0::/root:\napp:x:1000:1001::/home/app:\n' >lower/etc/passwd
printf 'app:x:1001:\nlog:x:4:app\n' >lower/etc/group
echo classified >lower/secret
echo first | tee lower/srv/state lower/deleted >lower/emptied/old
pack lower 0 0 755 . etc etc/passwd etc/group opt opt/report srv srv/state deleted emptied emptied/old
pack lower 70000 70001 4000 secret

echo second >upper/srv/state
ln upper/srv/state upper/srv/state.link
echo new >upper/emptied/new
touch upper/.wh.deleted upper/emptied/.wh..wh..opq
pack upper 1000 1001 750 srv
pack upper 1000 1001 600 srv/state srv/state.link
pack upper 0 0 644 .wh.deleted emptied/new emptied/.wh..wh..opq

umoci init --layout oci
umoci new --image oci:empty
umoci raw add-layer --image oci:empty --tag app lower.tar
umoci raw add-layer --image oci:app upper.tar
set --
for word in . state state.link /secret /deleted /emptied/old /emptied/new /bin/sh wait; do
    set -- "$@" --config.cmd "$word"
done
umoci config --image oci:app --config.entrypoint report --config.user app --config.workingdir /srv \
    --config.env PATH=/opt --config.env GREETING=hello --config.stopsignal SIGQUIT "$@"

skopeo --insecure-policy copy --quiet oci:oci:app oci-archive:oci.tar
skopeo --insecure-policy copy --quiet oci:oci:app docker-archive:docker.tar:localhost/app:1
gzip --keep docker.tar

# The bad ones.
head --bytes 100000 docker.tar >cut.tar
umoci config --image oci:app --tag arm --architecture arm64
tar --create --file escapes.tar --absolute-names --transform 's,.*,../outside,' lower/deleted
umoci raw add-layer --image oci:app --tag escapes escapes.tar
