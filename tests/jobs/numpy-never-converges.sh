#!/bin/bash
# The residual is NaN, so the loop computes for ever.
#
# label: hung
# kind: report-only
# cause: running
# load: busy
# needs: libopenblas0-pthread python3-numpy

exec python3 - <<'PY'
import numpy
matrix, x = numpy.random.rand(600, 600), numpy.zeros(600)
while True:
    y = matrix @ x
    y /= numpy.linalg.norm(y)
    if numpy.linalg.norm(y - x) < 1e-9:
        break
    x = y
PY
