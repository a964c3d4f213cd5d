#!/bin/sh
# Builds the layout `image` in the current folder: the tree $1, and shop.py in a layer of its own.
set -eu
umask 022
tar --create --file base.tar --directory "$1" --owner 0 --group 0 .
tar --create --file app.tar --directory "$(dirname "$0")" --owner 0 --group 0 --mode 644 \
    --transform 's,^,srv/,' shop.py

umoci init --layout image
umoci new --image image:shop
umoci raw add-layer --image image:shop base.tar
umoci raw add-layer --image image:shop app.tar
umoci config --image image:shop --config.user www-data --config.workingdir /srv \
    --config.env PATH=/usr/bin --config.entrypoint gunicorn --config.cmd --bind=:8000 \
    --config.cmd --workers=2 --config.cmd --timeout=0 --config.cmd --access-logfile=- \
    --config.cmd shop:application
rm base.tar app.tar
chmod -R a+rX image
