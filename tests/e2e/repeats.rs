//! Whether a job's I/O is new.

use iostall_tests::*;

pub const KILL_REPEATS: [&str; 4] = ["--on-busy", "report", "--on-repeat", "kill"];

/// Sets `$up` to a time in seconds, without I/O that counts.
pub const READ_CLOCK: &str = "read -r up _ < /proc/uptime";

/// A script that runs `step` again and again. `$i` counts the turns, and changes for the last time once there is a file
/// `stop`.
pub fn looping(step: &str) -> String {
    let count = "[ $stopped ] || { [ ! -e stop ] || stopped=1; i=$((i + 1)); }";
    format!(": > ready; i=0; while :; do {count}; {step}; sleep {}; done", seconds(span(0.2)))
}

/// The job lives while `$i` changes, and dies for repeating once it does not.
#[track_caller]
fn is_new_while_it_differs(step: &str, source: &str) {
    let job = Job::shared();
    job.start(&looping(step)).dir.wait_for("ready");
    job.watch(&KILL_REPEATS).lives_for(3.0).dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
    let verdict = job.wait_for_event("stalled");
    assert_eq!([&verdict["reason"], &verdict["activity"]], ["repeating"; 2], "{verdict}");
    assert_has(verdict["message"].as_str().unwrap(), source);
}

#[test]
fn a_line_with_a_clock() {
    is_new_while_it_differs(r#"date "+%F %T.%3N step $i""#, "date writing to stdout");
}

#[test]
fn a_time_on_another_day_than_today() {
    is_new_while_it_differs(r#"date "+%F %T fetched 2020-01-01 04:00:$((10 + i % 50))""#, "date writing to stdout");
}

#[test]
fn a_heartbeat_through_a_temporary_file_goes_by_its_text_and_its_final_name() {
    const HEARTBEAT: &str = "import itertools, os, sys, tempfile, time
open('ready', 'w')
for turn in itertools.count():
    step = -1 if os.path.exists('stop') else turn
    descriptor, name = tempfile.mkstemp(dir='.')
    os.write(descriptor, sys.argv[1].format(step).encode())
    os.replace(name, sys.argv[2].format(step))
    os.close(descriptor)
    time.sleep(float(os.environ['T']) / 10)";
    for arguments in ["step={} status", "done task-{}"] {
        let job = Job::shared();
        job.dir.write("heartbeat.py", HEARTBEAT);
        job.start(&format!("exec python3 heartbeat.py {arguments}")).dir.wait_for("ready");
        job.watch(&KILL_REPEATS).lives_for(3.0).dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
        assert_eq!(job.wait_for_event("stalled")["reason"], "repeating", "{arguments}");
    }
}

#[test]
fn a_heartbeat_through_mv_is_a_repeat() {
    for name in ["$(mktemp -p .)", "status.$((n += 1))"] {
        let heartbeat = format!("draft={name}; echo step $i > $draft; mv $draft status");
        let job = Job::shared();
        // Starting its programs any more often would be work.
        let pause = seconds(span(0.4));
        job.start(&format!("while :; do [ -e stop ] || i=$((i + 1)); {heartbeat}; sleep {pause}; done"));
        job.watch(&KILL_REPEATS).lives_for(2.0).dir.write("stop", "");
        assert_eq!(job.is_killed()["reason"], "repeating", "{name}");
    }
}

#[test]
fn a_temporary_file_that_is_slow_to_go_is_no_news_and_one_that_stays_is() {
    const DRAFTS: &str = "import os, tempfile, time
def draft(pause, stays):
    descriptor, name = tempfile.mkstemp(dir='.')
    os.close(descriptor)
    time.sleep(pause)
    stays or os.replace(name, 'status')
while True:
    draft(0, False)
    open('ready', 'a').close()
    draft(float(os.environ['T']) / 4, not os.path.exists('stop'))";
    let job = Job::shared();
    job.dir.write("drafts.py", DRAFTS);
    job.start("exec python3 drafts.py").dir.wait_for("ready");
    job.watch(&KILL_REPEATS).lives_for(3.0).dir.write("stop", "");
    assert_eq!(job.is_killed()["reason"], "repeating");
}

#[test]
fn a_tasks_own_file_is_new_although_it_soon_goes_or_is_named_like_an_index() {
    const TASKS: &str = "import itertools, os, sys, time
from pathlib import Path
os.mkdir('inbox'); os.mkdir('done'); open('ready', 'w')
for turn in itertools.count():
    name = 'new-task' if os.path.exists('stop') else f'task-{turn}'
    exec(sys.argv[1])
    time.sleep(float(os.environ['T']) / 10)";
    let steps = [
        "Path(name).touch(); os.unlink(name)",
        "Path('inbox', 'new' + name).touch(); os.rename('inbox/new' + name, 'done/new' + name)",
        "Path(name + '.tmp').write_text('ok'); os.rename(name + '.tmp', name)",
        "print(name, file=open('results-shm', 'a'))",
        "os.path.exists('/processed/' + name); open('beat', 'w')",
    ];
    let jobs = steps.map(|step| {
        let job = Job::shared();
        job.dir.write("tasks.py", TASKS);
        job.start(&format!("exec python3 tasks.py \"{step}\"")).dir.wait_for("ready");
        job.watch(&KILL_REPEATS);
        job
    });
    wait_timeouts(3.0);
    for job in &jobs {
        job.lives_for(0.0).dir.write("stop", "");
    }
    for (job, step) in jobs.iter().zip(steps) {
        assert_eq!(job.is_killed()["reason"], "repeating", "{step}");
    }
}

#[test]
fn paging_in_a_library_again_is_a_repeat_and_paging_in_data_is_not() {
    const READER: &str = "import mmap, os, time
files = {name: os.open(name, os.O_RDONLY) for name in ['data', 'libcode.so.1']}
for file in files.values(): os.fsync(file)
open('ready', 'w')
while True:
    file = files['libcode.so.1' if os.path.exists('stop') else 'data']
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    with mmap.mmap(file, 0, prot=mmap.PROT_READ) as pages: pages[0]
    time.sleep(float(os.environ['T']) / 5)";
    let job = Job::shared();
    for (name, text) in [("reader.py", READER), ("data", "x"), ("libcode.so.1", "x")] {
        job.dir.write(name, text);
    }
    job.start("exec python3 reader.py").dir.wait_for("ready");
    job.watch(&KILL_REPEATS).lives_for(3.0).dir.write("stop", "");
    assert_eq!(job.is_killed()["reason"], "repeating");
}

#[test]
fn a_line_with_a_clients_port() {
    is_new_while_it_differs("n=$((n + 1)); echo 127.0.0.1:$((40000 + n)) GET /item/$i", "sh writing to stdout");
}

#[test]
fn a_bar_that_is_redrawn() {
    let draw = r"printf '\r%s/900 [%ss<%ss, %s it/s]' $i $up $((n * 7)) $((9000 / n))";
    is_new_while_it_differs(&format!("n=$((n + 1)); {READ_CLOCK}; {draw}"), "sh writing to stdout");
}

#[test]
fn a_measured_duration_is_new_and_one_that_moves_with_the_clock_is_not() {
    let print = "if [ -e stop ]; then echo ran for $up s; else echo ran for 0.$((600 + i * 37 % 200)) s; fi";
    is_new_while_it_differs(&format!("{READ_CLOCK}; {print}"), "sh writing to stdout");
}

#[test]
fn a_simulations_own_time_is_new() {
    is_new_while_it_differs("echo $(date +%T) Time = $((i * 5)).5s", "sh writing to stdout");
}

#[test]
fn a_line_in_a_log_that_is_split_across_writes() {
    is_new_while_it_differs("{ printf 'step '; printf $i; echo ' done'; } >> log", "sh writing to ");
}

#[test]
fn a_status_file_without_a_line_end() {
    is_new_while_it_differs("printf 'at step %s' $i > status", "sh changing status");
}

#[test]
fn a_line_that_is_too_long_to_hold() {
    is_new_while_it_differs(r"printf '%s %09000d\n' $i 0", "sh writing to stdout");
}

#[test]
fn a_programs_arguments() {
    is_new_while_it_differs("/bin/true $i", "runs of true");
}

#[test]
fn a_change_to_a_name() {
    is_new_while_it_differs(": > part$i", "sh changing part");
}

#[test]
fn a_read_of_a_file_that_another_job_changes() {
    let (job, writer) = (Job::shared(), Job::shared());
    job.dir.write("state", "");
    writer.start(&looping(&format!("[ x$i = x$last ] || echo $i >> {}; last=$i", job.dir.join("state").display())));
    job.start(&looping("read -r line < state")).dir.wait_for("ready");
    job.watch(&KILL_REPEATS).lives_for(3.0).dies_a_timeout_after(|| _ = writer.dir.write("stop", ""));
    assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "sh reading state");
}

#[test]
fn data_and_pings_are_always_new() {
    let jobs = [r"printf '\000\001' >> data", "iostall ping"].map(|step| {
        let job = Job::shared();
        job.watch(&KILL_REPEATS).start(&looping(&format!("if [ -e stop ]; then echo waiting; else {step}; fi")));
        job
    });
    jobs[0].lives_for(3.0);
    for job in jobs {
        job.lives_for(0.0).dir.write("stop", "");
        assert_eq!(job.is_killed()["reason"], "repeating");
    }
}

#[test]
fn a_job_that_repeats_itself_lives_while_it_computes() {
    let job = Job::shared();
    job.start(&format!("workload busy compute & {}", looping("echo working"))).dir.wait_for("ready");
    job.watch(&KILL_REPEATS).lives_for(4.0).dir.write("stop", "");
    assert_eq!(job.is_killed()["reason"], "repeating");
}

#[test]
fn by_default_repeats_get_one_notice_and_no_verdict() {
    let (job, ignored) = (Job::shared(), Job::shared());
    ignored.start(&looping("echo waiting")).watch(&["--on-repeat", "ignore"]);
    job.start(&looping("echo waiting")).watch(&["--action", "touch /nonexistent/acted"]);
    let notice = job.wait_for_event("repeating");
    assert_has(notice["message"].as_str().unwrap(), "sh writing to stdout");
    assert_has(notice["message"].as_str().unwrap(), "`--on-repeat=kill`");
    job.lives_for(3.0);
    assert_eq!([job.events("repeating").len(), ignored.events("repeating").len()], [1, 0]);
    wait_until("its activity", || job.status()["activity"] == "repeating");
    job.dies_a_timeout_after(|| _ = job.watch(&["--on-repeat", "kill"]));
}

#[test]
fn a_source_of_noise_can_be_left_out() {
    let job = Job::shared();
    job.start("exec workload stderr").watch(&[]).lives_for(2.0);
    job.dies_a_timeout_after(|| _ = job.watch(&["--count", "default,-stderr"]));
}

#[test]
fn a_flood_from_one_job_neither_blinds_nor_saves_another() {
    let node = Node::with("");
    let [flood, hung, healthy] = [(); 3].map(|()| Job::on(&node));
    flood.watch(&["--progress", "y", "--on-stall", "report"]).start("yes 'a line' | nice cat > /dev/null");
    hung.watch(&KILL_REPEATS).start(&looping("echo waiting"));
    healthy.watch(&["--progress", "step"]).start(&looping("echo step $i"));
    assert_eq!(hung.is_killed()["reason"], "repeating");
    healthy.lives_for(2.0).dir.write("stop", "");
    assert_eq!(healthy.is_killed()["reason"], "no-progress");
}
