#!/bin/bash
# Commits to the same row again and again, without output.
#
# label: healthy
# kind: progressing
# needs: sqlite3
# quick: yes

{
    echo 'PRAGMA journal_mode = WAL; CREATE TABLE state (step); INSERT INTO state VALUES (0);'
    for _ in {1..28}; do echo 'UPDATE state SET step = step + 1;'; sleep 0.5; done
} | sqlite3 -bail results.db
