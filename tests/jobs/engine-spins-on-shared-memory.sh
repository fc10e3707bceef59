#!/bin/bash
# A model of an inference engine whose worker is stuck. It polls shared memory, yields, and logs one line now and then.
#
# label: hung
# kind: repeating
# cause: thread
# load: parallel

exec python3 - <<'PY'
import contextlib, mmap, os, threading, time
ring = mmap.mmap(-1, 4096)
@contextlib.contextmanager
def flags():
    with memoryview(ring)[:2] as view:
        yield view
def wait_for(slot, value):
    since, notices = time.monotonic(), 1
    while True:
        with flags() as view:
            if view[slot] == value:
                return
        os.sched_yield()
        if time.monotonic() - since > 0.5 * notices:
            print(f"(engine pid={os.getpid()}) INFO {time.strftime('%m-%d %H:%M:%S')} "
                  "no message in the ring for 60 seconds; a process may be stuck or compiling", flush=True)
            notices += 1
if os.fork() == 0:
    for step in range(1, 7):
        wait_for(0, step)
        time.sleep(0.2)
        ring[1] = step
    threading.Event().wait()  # a collective that the other group never joins
for step in range(1, 200):
    ring[0] = step
    wait_for(1, step)
    print("prompts done:", step, flush=True)
PY
