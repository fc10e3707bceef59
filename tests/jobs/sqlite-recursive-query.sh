#!/bin/bash
# Python waits while SQLite works through long queries in memory, and prints only at the end.
#
# label: healthy
# kind: computing
# load: busy

exec python3 - <<'PY'
import sqlite3, time

WALK = """with recursive walk(n, x) as (
    select 0, ? union all select n + 1, x * 48271 % 2147483647 from walk where n < 500000
) select avg(x) from walk"""
database = sqlite3.connect(":memory:")
end = time.time() + 14
means = []
while time.time() < end:
    means.append(database.execute(WALK, (len(means) + 1,)).fetchone()[0])
print(sum(means) / len(means))
PY
