//! A daemon with real cgroups in Slurm's shapes. Slurm's commands are scripts that record what they are asked in
//! `calls`, and what `ps` would show in `arguments`. `squeue` prints each field from the file of that name.

use std::sync::Arc;

use iostall_tests::*;

use crate::slurm_hooks::hook;

/// Without arguments, scontrol reads its commands from its standard input.
const LOG: &str = r#"cd "${0%/*}"; printf '%s\n' "${0##*/} $*" >> arguments
[ $# -gt 0 ] || { set -f; set -- $(cat); set +f; }
printf '%s\n' "${0##*/} $*" >> calls"#;
const SQUEUE: &str = r#"
[ ! -e instead ] || exec sh instead
[ ! -e before ] || sh before
for word; do case $word in --jobs=*) id=${word#*=};; --Format=*) format=${word#*=};; --format=*) exec cat short-format;; esac; done
IFS=,
for field in $format; do
    name=${field%%:*}; [ ! -e "$name-$id" ] || name=$name-$id
    if [ "$name" = JobID ]; then value=$id; else read -r value < "$name"; fi
    printf %s "$value${field#*:}"
done
echo"#;
const SCONTROL: &str =
    r#"[ ! -e "$1-fails" ] || exit 1; [ "$1" != update ] || echo "${3#*=}" > "admin_comment-${2#*=}""#;
const FIELDS: [(&str, &str); 11] = [
    ("JobArrayID", "x"),
    ("State", "RUNNING"),
    ("BatchFlag", "1"),
    ("HetJobID", "N/A"),
    ("NodeList", "n1"),
    ("RestartCnt", "0"),
    ("BatchHost", "n/a"),
    ("Reason", "None"),
    ("Requeue", "1"),
    ("TimeLeft", "2:00:00"),
    ("admin_comment", "earlier"),
];

/// A node whose `system.slice` is the job's own cgroup.
pub struct Site {
    pub job: Job,
    pub commands: Scratch,
    name: &'static str,
}

impl Site {
    pub fn new(more_config: impl FnOnce(&Scratch) -> String) -> Self {
        Self::named("n1", more_config)
    }

    pub fn named(name: &'static str, more_config: impl FnOnce(&Scratch) -> String) -> Self {
        let commands = Scratch::default();
        FIELDS.iter().for_each(|(field, value)| _ = commands.write(field, value));
        for (program, body) in [("squeue", SQUEUE), ("scontrol", SCONTROL), ("scancel", "")] {
            commands.script(program, &format!("{LOG}\n{body}"));
        }
        let config = format!(
            "policy.timeout = {}\n[slurm]\nbin-dir = '{}'\n{}",
            seconds(timeout()),
            commands.path().display(),
            more_config(&commands)
        );
        let job = Job::on(&Node::down(&config));
        job.node.start(&[]);
        commands.write("cgroup.conf", format!("CgroupSlice={}\n", job.cgroup.path.file_name().unwrap().display()));
        Self { job, commands, name }
    }

    /// Two nodes that can ask each other. `before_second` runs between the starts of their daemons.
    pub fn pair(names: [&'static str; 2], node_list: &str, before_second: impl FnOnce()) -> [Self; 2] {
        let ports = [free_port(), free_port()];
        let start = |index: usize| {
            let site = Self::named(names[index], |dir| {
                format!(
                    "[cluster]\nkey-file = '{}'\nnode = '{}'\nlisten = '127.0.0.1:{}'\naddresses.{} = '127.0.0.1:{}'",
                    dir.cluster_key(),
                    names[index],
                    ports[index],
                    names[1 - index],
                    ports[1 - index]
                )
            });
            site.commands.write("NodeList", node_list);
            site
        };
        let first = start(0);
        before_second();
        [first, start(1)]
    }

    pub fn address(&self) -> String {
        let config = self.node().dir.read("iostall.toml");
        config.lines().find_map(|line| line.strip_prefix("listen = ")).unwrap().trim_matches('\'').to_owned()
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.job.node
    }

    pub fn prolog(&self, id: u32, more: &[(&str, &str)]) -> String {
        let conf = self.commands.join("slurm.conf").display().to_string();
        let usual = [("SLURM_CONF", conf.as_str()), ("SLURM_JOB_COMMENT", "iostall"), ("SLURMD_NODENAME", self.name)];
        hook(self.node(), "prolog", id, &[&usual, more].concat())
    }

    /// `step` is `batch` or a number.
    pub fn start_step(&self, id: u32, step: &str, script: &str) {
        self.job.start_in(&format!("slurmstepd.scope/job_{id}/step_{step}/user/task_0"), script);
    }

    /// The job's script, run by this user.
    pub fn start_step_as(&self, uid: u32, id: u32, script: &str) -> Running {
        let mut command = self.node().command("sh");
        command.args(["-c", script]).current_dir(self.job.dir.path());
        let below = format!("slurmstepd.scope/job_{id}/step_batch/user/task_0");
        Running::start(self.job.cgroup.enter(&below, uid, &mut command))
    }

    /// A job on this node alone, whose script hangs.
    pub fn hang(&self, id: u32, comment: &str) {
        self.prolog(id, &[("SLURM_JOB_COMMENT", comment)]);
        self.start_step(id, "batch", "exec sleep 1000");
    }

    pub fn calls(&self, part: &str) -> usize {
        self.commands.read("calls").lines().filter(|call| call.contains(part)).count()
    }

    /// Waits for a job's verdict, which is a report that names what is unknown.
    #[track_caller]
    pub fn reports(&self, id: u32, unknown: &str, detail: &str) {
        let (node, id) = (self.node(), id.to_string());
        assert_has(node.wait_for_event(&id, "stalled")["message"].as_str().unwrap(), detail);
        assert_eq!(node.report(&id)["outcome"], "report");
        assert_eq!(node.wait_for_event(&id, "unknown")["reason"], unknown);
    }

    pub fn is_populated(&self, below: &str) -> bool {
        !std::fs::read_to_string(self.job.cgroup.path.join(below).join("cgroup.procs")).unwrap().is_empty()
    }

    pub fn start_stepd(&self, job: &str) {
        self.job.start_in(
            &format!("{job}/step_batch/slurm"),
            "d=$(mktemp -d -p .); cd $d; ln -s $(command -v workload) slurmstepd; exec ./slurmstepd write",
        );
    }
}
