#!/bin/bash
# make -s compiles one generated file after another.
#
# label: healthy
# kind: progressing
# load: busy
# needs: gcc make

cat > Makefile <<'RULES'
%.c: ; seq 100 | sed 's/.*/double f$*_&(double x) { for (int i = 0; i < &; i++) x = x * x + i; return x; }/' > $@
%.o: %.c ; gcc -O2 -c $<
RULES
for ((part = 0; SECONDS < 14; part++)); do make -s "a$part.o" "b$part.o" "c$part.o" || exit; done
