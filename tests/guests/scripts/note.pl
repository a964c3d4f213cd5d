# A CGI script that files a note under the name in the query, and trusts that name.
use strict;
use warnings;

sub parse {
    my ($query) = @_;
    return {map { split /=/ } split /&/, $query};
}

sub save {
    my ($name, $text) = @_; my $path = "/var/notes/$name";
    open my $file, '>', $path or die "$path: $!";
    print {$file} $text;
    return close $file;
}
my $form = parse($ENV{QUERY_STRING});
eval {
    die 'not a number' if $form->{text} =~ /\D/;
};

save($form->{name}, $form->{text});
print "saved\n";
