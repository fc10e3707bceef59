//! How long a look at what a job waits for takes, on a node with 100,000 sockets.

use std::time::Instant;

use iostall_tests::*;
use serde_json::json;

use crate::{cpu_time, spread, syscall_node};

/// Opens this many connections to itself, of which half are TCP. It then waits in as many threads, or on all of them.
const HOLDER: &str = "import resource, select, socket, sys, threading
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
pairs, threads, name = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
listener, held = socket.create_server(('127.0.0.1', 0)), []
for _ in range(pairs // 2):
    held += [socket.create_connection(listener.getsockname()), listener.accept()[0], *socket.socketpair()]
threading.stack_size(1 << 18)
for _ in range(threads): threading.Thread(target=threading.Event().wait).start()
poll = select.poll()
outside = [open('outside', 'rb', 0)] if name == 'ready' else []
for each in held[::2] + outside: poll.register(each, select.POLLIN)
open(name, 'w')
poll.poll()";

pub fn measure() {
    let node = syscall_node("rest = false");
    let neighbours = Job::on(&node);
    neighbours.dir.write("holder.py", HOLDER);
    for number in 0..10 {
        neighbours
            .start(&format!("exec python3 holder.py 5000 0 held-{number}"))
            .dir
            .wait_for(&format!("held-{number}"));
    }
    // A few short of 20,000, which is the limit on open files in some containers.
    for (what, arguments) in [("5,000 threads", "2 5000"), ("19,980 descriptors", "9990 0")] {
        let job = Job::on(&node);
        job.dir.write("holder.py", HOLDER);
        // Its other end is outside, so that the whole node is searched.
        neighbours.start(&format!("cd {}; mkfifo outside; exec sleep 1000 > outside", job.dir.path().display()));
        job.dir.wait_for("outside");
        job.start(&format!("exec python3 holder.py {arguments} ready")).dir.wait_for("ready");
        let look = |_| {
            let start = Instant::now();
            iostall::bench::look_at_waits(job.cgroup.processes()).unwrap();
            start.elapsed().as_secs_f64()
        };
        println!("a job with {what}: {} s (target 1 s)", spread(&Vec::from_iter((0..9).map(look)), 2));
    }

    for (what, script) in [("progresses", "exec workload write"), ("computes", "exec workload busy compute")] {
        let job = Job::on(&node);
        job.start(script).watch(&[]);
        let before = cpu_time(node.pid());
        let looks = (0..40).filter(|_| {
            wait_timeouts(0.1);
            job.status()["waits"] != json!(null)
        });
        println!(
            "a job that {what}: {} chains, and {:.0?} of the daemon's time in 8 s (target none)",
            looks.count(),
            cpu_time(node.pid()) - before
        );
    }
}
