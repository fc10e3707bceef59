#!/bin/bash
# Another job on the node holds the cache's lock while it fills the cache.
#
# label: healthy
# kind: waiting
# prepare: flock cache.lock bash -c 'for i in {1..28}; do echo $i >> cache; sleep .5; done' & sleep .5

echo "opening the cache"
flock cache.lock wc -l cache
