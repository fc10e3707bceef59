#!/bin/bash
# The list of files is empty, so sort reads an input that stays open.
#
# label: hung
# kind: silent
# cause: empty-pipe

shopt -s nullglob
echo merging
{ sort ./*.tsv | gzip > merged.gz; } < <(sleep infinity)
