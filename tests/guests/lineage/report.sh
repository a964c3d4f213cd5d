#!/bin/sh
# Makes a report of the sales of three regions, each fetched from a web server. One figure is wrong.
# The programs in /usr/local/bin are the host's.
set -e
bin=/usr/local/bin
mkdir -p /www /out
printf 'nuts 120\nbolts 75\nwashers 310\n' >/www/north
printf 'gears 42\naxles 99173\nchains 18\n' >/www/south
printf 'belts 64\nvalves 230\npumps 7\n' >/www/west
httpd -h /www

for region in north south west; do
    $bin/curl -s "http://127.0.0.1/$region" | $bin/gzip >"/tmp/$region.gz"
done
# shellcheck disable=SC2016 # The dollars are awk's.
for region in north south west; do
    $bin/gzip -dc "/tmp/$region.gz"
    rm "/tmp/$region.gz"
done | $bin/sort | $bin/mawk '{ print $1, $2 * 3 }' >/out/report

# Some of these get the wrong figure, and some only its neighbours.
grep axles /out/report >/out/axles
grep belts /out/report >/out/belts
wc -l </out/report >/out/count
nc -l -p 81 -e dd of=/out/collected status=none &
nc -l -p 82 -e dd of=/out/other status=none &
until [ "$(netstat -ltn | grep -c ':8[12] ')" = 2 ]; do sleep 0.01; done
nc 127.0.0.1 81 </out/axles
nc 127.0.0.1 82 </out/belts
wait
cat /out/report
