#!/bin/bash
# A solver's residual has become NaN, so its loop goes round in exactly the same state.
#
# label: hung
# kind: silent
# cause: running
# load: busy
# needs: gcc libc6-dev
# prepare: echo 'int main(){volatile double r=0./0;while(!(r<1e-9))r*=.5;}' | cc -O2 -xc - -o solver

exec ./solver
