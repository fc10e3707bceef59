#!/bin/bash
# A rate-limited client fetches one hour of weather after another, keeps them in memory, and logs each by its date.
#
# label: healthy
# kind: progressing

exec python3 - <<'PY'
import datetime, time

hour = datetime.datetime(2020, 1, 1)
for _ in range(20):
    time.sleep(0.7)
    print("fetched", hour)
    hour += datetime.timedelta(hours=1)
PY
