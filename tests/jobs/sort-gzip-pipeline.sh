#!/bin/bash
# Sorts and compresses batches in pipes, and prints one checksum.
#
# label: healthy
# kind: computing
# load: busy

set -o pipefail
while ((SECONDS < 14)); do shuf -i 1-300000 | sort; done | gzip -9 | sha256sum
