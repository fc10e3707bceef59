#!/bin/bash
# Waits for a database that another job has locked while it imports rows.
#
# label: healthy
# kind: waiting
# needs: sqlite3
# prepare: { echo 'create table hits(id); begin exclusive;'; for i in {1..28}; do echo "insert into hits values ($i); select $i;"; sleep .5; done; echo 'commit;'; } | sqlite3 hits.db > import.log & sleep 1

exec sqlite3 -cmd '.timeout 3600000' hits.db 'select count(*) from hits'
