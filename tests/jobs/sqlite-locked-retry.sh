#!/bin/bash
# Tries again each second, and is told each time that the database is locked.
#
# label: hung
# kind: repeating
# cause: file-lock
# needs: sqlite3
# quick: yes

sqlite3 results.db 'CREATE TABLE results (value)' 'BEGIN EXCLUSIVE' '.shell touch locked; sleep infinity' &
until [ -e locked ]; do sleep 0.1; done
until sqlite3 results.db 'INSERT INTO results VALUES (1)'; do sleep 1; done
