#!/bin/bash
# A rule reads a named pipe that nothing writes.
#
# label: hung
# kind: silent
# cause: named-pipe
# hangs-after: 8
# needs: snakemake

cat > Snakefile <<'RULES'
rule all:
    input: expand("{sample}.counts", sample=range(7))
rule count:
    output: "{sample}.counts"
    shell: "mkfifo reads; wc reads > {output}"
RULES
exec snakemake --cores 1
