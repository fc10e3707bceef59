#!/bin/bash
# A driver polls its task table until all tasks are done. The worker that claimed the last has died.
#
# label: hung
# kind: repeating
# cause: other
# needs: sqlite3

sqlite3 tasks.db "pragma journal_mode=wal; create table task(state); insert into task values ('done'), ('running');"
while [ "$(sqlite3 tasks.db "select count(*) from task where state != 'done'")" != 0 ]; do
    sleep 0.5
done
