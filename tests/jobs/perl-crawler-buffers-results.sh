#!/bin/bash
# A rate-limited Perl client writes a result for each query, and Perl keeps them in its buffer.
#
# label: healthy
# kind: stalls
# needs: perl

exec perl - <<'PERL'
open my $out, '>', 'hits.tsv' or die $!;
for my $query (1 .. 28) {
    select undef, undef, undef, 0.5;
    print $out "P$query\t", rand(), "\n";
}
close $out or die $!;
PERL
