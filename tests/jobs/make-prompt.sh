#!/bin/bash
# A recipe asks a question on an input that stays open.
#
# label: hung
# kind: silent
# cause: empty-pipe
# needs: make
# quick: yes

cat > Makefile <<'RULES'
install: ; echo new > built; echo old > installed; cp -i built installed
RULES
make < <(sleep infinity)
