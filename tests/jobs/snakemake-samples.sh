#!/bin/bash
# A workflow of short rules, one after another.
#
# label: healthy
# kind: progressing
# needs: snakemake

cat > Snakefile <<'RULES'
rule all:
    input: expand("{sample}.counts", sample=range(7))
rule count:
    output: "{sample}.counts"
    shell: "sleep 1.5; seq 1{wildcards.sample}000 | wc > {output}"
RULES
exec snakemake --cores 1
