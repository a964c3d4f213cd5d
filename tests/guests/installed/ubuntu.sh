#!/bin/sh
# Makes the current folder a repository in which a kernel has the names that Ubuntu gives its packages.
# usage: ubuntu.sh IMAGE MODULES RELEASE
set -eu
version=6.8.0-1-generic
mkdir -p "linux-image-$version/boot" "linux-modules-$version/lib/modules"
cp "$1" "linux-image-$version/boot/vmlinuz-$version"
cp -RL "$2" "linux-modules-$version/lib/modules/$3"

# usage: package NAME DEPENDENCY
package() {
    install -d -m 755 "$1" "$1/DEBIAN"
    printf 'Package: %s\nVersion: 1\nArchitecture: all\nDepends: %s\n' "$1" "$2" >"$1/DEBIAN/control"
    dpkg-deb -Znone --build "$1"
}
package linux-image-virtual "linux-image-$version"
package "linux-image-$version" "linux-modules-$version"
package "linux-modules-$version" kmod
dpkg-scanpackages . >Packages
