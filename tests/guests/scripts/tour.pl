# Takes every kind of path between statements.
use strict;
use warnings;

sub report {
    my ($depth, @frames) = (0);
    while (my @call = caller $depth++) {
        my $outer = $depth;
        $outer++ while ((caller $outer)[3] // '') eq '(eval)';
        push @frames, ((caller $outer)[3] // '(main)') . ":$call[2]" if $call[3] ne '(eval)';
    }
    syswrite STDOUT, "stack @frames\n";
    return;
}

sub fail {
    my ($number) = @_;
    if ($number % 3 == 0) {
        die "no $number\n";
    }
    elsif ($number == 4) {
        report();
    }
    else {
        $number++;
    }
    return $number;
}

sub counter {
    my $count = 0;
    return sub {
        return ++$count;
    };
}

sub Guard::DESTROY {
    my $gone = 1;
    return;
}

sub main {
    my ($next, $total) = (counter(), 0);
    while ((my $number = $next->()) < 7) {
        my $guard = bless {}, 'Guard';
        eval {
            $total += fail($number);
            1;
        } or next;
        unless ($total % 2) {
            $total--;
        }
    }
    for my $index (1 .. 3) {
        $total += do {
            $index * 2;
        };
    }
    return $total;
}

main();
