#!/bin/bash
# A local cluster works through its tasks without output.
#
# label: healthy
# kind: computing
# load: busy
# needs: python3-distributed python3-numpy

cat > analysis.py <<'PY'
import time, distributed, numpy
def spectrum(seed):
    end, random = time.monotonic() + 1, numpy.random.default_rng(seed)
    while time.monotonic() < end:
        peak = abs(numpy.fft.rfft(random.random(65_536))).max()
    return peak
if __name__ == "__main__":
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client:
        print("the cluster is up")
        print(max(client.gather(client.map(spectrum, range(28)))))
PY
exec python3 analysis.py
