#!/bin/bash
# The twin of endless-loop: all of this integrator's state is in floating-point registers.
#
# label: healthy
# kind: computing
# load: busy
# needs: gcc libc6-dev
# prepare: echo 'int main(){double t=0,x=1,y=0;while(t<1e18){y-=x*1e-6;x+=y*1e-6;t+=1e-6;}return x;}' | cc -O2 -xc - -o orbit

timeout 14 ./orbit
[ $? = 124 ]
