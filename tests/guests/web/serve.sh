#!/bin/sh
# Serves this folder with nginx until standard input ends, then prints what the database holds.
# An argument is a shell command to run first.
set -eu
[ $# -eq 0 ] || sh -c "$1"
cd /srv/web
sqlite3 visits.db 'CREATE TABLE visits (id INTEGER PRIMARY KEY, name TEXT)'
seq 20000 >numbers.txt
fcgiwrap -s unix:/run/cgi.socket </dev/null &
while [ ! -S /run/cgi.socket ]; do sleep 0.05; done
nginx -c /srv/web/nginx.conf
echo serving
cat >/dev/null
nginx -c /srv/web/nginx.conf -s quit 2>/dev/null
while [ -e /run/nginx.pid ]; do sleep 0.05; done
sqlite3 visits.db 'SELECT id, name FROM visits'
