#!/bin/bash
# Matrix products in BLAS, without output.
#
# label: healthy
# kind: computing
# load: busy
# needs: libopenblas0-pthread python3-numpy

exec python3 - <<'PY'
import time, numpy
matrix, block = numpy.random.rand(600, 600), numpy.random.rand(600, 600)
end = time.monotonic() + 14
while time.monotonic() < end:
    block = matrix @ block
    block /= numpy.linalg.norm(block)
print(block[0, 0])
PY
