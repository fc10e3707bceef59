#!/bin/bash
# Waits an hour for a lock that a stuck writer holds.
#
# label: hung
# kind: silent
# cause: file-lock
# needs: sqlite3

sqlite3 results.db 'CREATE TABLE results (value)' 'BEGIN EXCLUSIVE' '.shell touch locked; sleep infinity' &
until [ -e locked ]; do sleep 0.1; done
sqlite3 -cmd '.timeout 3600000' results.db 'INSERT INTO results VALUES (1)'
