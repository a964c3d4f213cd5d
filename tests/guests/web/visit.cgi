#!/usr/bin/perl
# Stores the query string as a visit, and answers with the visit's number.
use strict;
use warnings;
use DBI;

my $name = $ENV{QUERY_STRING};
my $database = DBI->connect('dbi:SQLite:/srv/web/visits.db', '', '', {RaiseError => 1});
$database->do('INSERT INTO visits (name) VALUES (?)', undef, $name);
print "Content-Type: text/plain\r\n\r\n", 'visit ', $database->last_insert_id, " by $name\n";
