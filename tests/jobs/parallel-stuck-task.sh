#!/bin/bash
# One task of the sweep never ends, and GNU parallel goes on testing for a full disk.
#
# label: hung
# kind: repeating
# cause: sleep
# needs: parallel

seq 4 | parallel --jobs 2 'test {} != 3 || sleep infinity; echo case {} solved'
