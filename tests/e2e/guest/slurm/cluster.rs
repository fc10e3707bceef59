//! Starts the cluster, once, and submits jobs to it.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use iostall_tests::*;

use crate::guest::shell;

/// With `ReturnToService=2`, a late answer from a node would undo a test's setting it down.
const SLURM_CONF: &str = "\
ClusterName=test
SlurmctldHost=guest(127.0.0.2)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmdLogFile=/share/slurmd-%n.log
SlurmctldLogFile=/share/slurmctld.log
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,bf_interval=2,sched_interval=2
SlurmdParameters=config_overrides
ReturnToService=1
MessageTimeout=60
MinJobAge=3600
AuthInfo=cred_expire=20
JobFileAppend=1
KillWait=10
TmpFS=/scratch/%n
Prolog=/etc/slurm/prolog
Epilog=/etc/slurm/epilog
NodeName=n1 NodeHostname=guest NodeAddr=127.0.0.2 Port=17001 CPUs=32
NodeName=n2 NodeHostname=guest NodeAddr=127.0.0.2 Port=17002 CPUs=32
PartitionName=main Nodes=n[1-2] Default=YES
PartitionName=watched Nodes=n[1-2]
";

/// Lets a test give one node a Prolog of the site's, which runs before iostall's.
const SITE_PROLOG: &str =
    "[ ! -e /run/slurm/prolog-$SLURMD_NODENAME ] || PATH=/usr/bin:/bin /bin/sh /run/slurm/prolog-$SLURMD_NODENAME";

/// Slurm forgets an ended job after a minute, and then only `sacct` knows it.
const START_ACCOUNTING: &str = r#"
    cd /etc/slurm
    printf '%s\n' AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=127.0.0.2 \
        AccountingStoreFlags=job_comment >> slurm.conf
    sed -i s/^MinJobAge.*/MinJobAge=60/ slurm.conf
    (umask 077; printf '%s\n' DbdHost=guest DbdAddr=127.0.0.2 SlurmUser=root StorageType=accounting_storage/mysql \
        StorageHost=127.0.0.1 StorageUser=root LogFile=/share/slurmdbd.log PidFile=/run/slurmdbd.pid \
        MessageTimeout=60 > slurmdbd.conf)
    mkdir -p /scratch/database /run/mysqld
    cp -r /var/lib/mysql/mysql /var/lib/mysql/aria_log* /scratch/database
    setsid mariadbd --no-defaults --user=root --datadir=/scratch/database --skip-grant-tables --bind-address=127.0.0.1 \
        --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0 --innodb-use-native-aio=0 > /share/mariadb.log 2>&1 &
    until grep -qs 'ready for connections' /share/mariadb.log; do sleep 1; done
    LD_LIBRARY_PATH=/opt/bin slurmdbd
    until grep -qs 'slurmdbd version .* started' /share/slurmdbd.log; do sleep 1; done
"#;

pub struct Cluster {
    pub nodes: [Arc<Node>; 2],
    /// Held for writing by a test that stops a daemon or looks at the whole cluster.
    turn: RwLock<()>,
}

/// Slurm takes its time to start a step under emulation.
pub fn limit() -> Duration {
    timeout() * 3
}

impl Cluster {
    fn get() -> &'static Self {
        static CLUSTER: OnceLock<Cluster> = OnceLock::new();
        CLUSTER.get_or_init(Self::start)
    }

    pub fn shared(test: impl FnOnce(&'static Self)) {
        let _turn = Self::get().turn.read().unwrap_or_else(PoisonError::into_inner);
        test(Self::get());
    }

    pub fn alone(test: impl FnOnce(&'static Self)) {
        let _turn = Self::get().turn.write().unwrap_or_else(PoisonError::into_inner);
        test(Self::get());
    }

    /// As in `24.11`.
    pub fn release() -> String {
        std::env::var("IOSTALL_TEST_SLURM").expect("this guest has no Slurm")
    }

    /// Without `PrologFlags=Alloc,Contain`, a prolog runs only when a step comes, and a job's cgroup lasts only as
    /// long as its steps.
    pub fn has_alloc_flag() -> bool {
        Self::release() != "24.11"
    }

    fn start() -> Self {
        let flags = if Self::has_alloc_flag() { "PrologFlags=Alloc,Contain" } else { "" };
        let has_accounting = std::env::var("IOSTALL_TEST_GUEST").unwrap() == "slurm-admin";
        let start_accounting = if has_accounting { START_ACCOUNTING } else { "" };
        shell(&format!(
            "ip addr add 127.0.0.2/8 dev lo
             echo '127.0.0.1 localhost\n127.0.0.2 guest' > /etc/hosts
             echo ann:x:{ANN}:{ANN}::/scratch:/bin/sh >> /etc/passwd
             echo ann:x:{ANN}: >> /etc/group
             # For --export=NONE, Slurm gets the environment through su.
             echo 'ann:*:20000::::::' >> /etc/shadow
             mkdir -p /etc/slurm /run/slurm/state /run/slurm/n1 /run/slurm/n2 /run/munge
             mkdir -m 1777 /scratch/n1 /scratch/n2
             cd /etc/slurm
             echo '{SLURM_CONF}{flags}' > slurm.conf
             ln -s libiostall_spank.so /opt/bin/io-watchdog.so
             echo 'required /opt/bin/io-watchdog.so socket=/run/iostall-%n/socket io-watchdog=/opt/bin/io-watchdog' > plugstack.conf
             for hook in prolog epilog; do
                 sed 's|/usr/bin/iostall|/opt/bin/iostall --socket /run/iostall-$SLURMD_NODENAME/socket|' {packaging}/$hook > $hook
                 chmod +x $hook
             done
             sed -i '1a {SITE_PROLOG}' prolog
             echo IgnoreSystemd=yes > cgroup.conf
             if cd /sys/fs/cgroup && [ -e cgroup.controllers ]; then
                 mkdir system.slice
                 for dir in . system.slice; do echo +cpuset +cpu +memory +pids > $dir/cgroup.subtree_control; done
             fi
             (umask 77; head -c 128 /dev/urandom > /run/key)
             munged --force --key-file /run/key --seed-file /run/seed --log-file /run/munge.log
             {start_accounting}
             slurmctld -i; slurmd -N n1; slurmd -N n2",
            packaging = source("packaging/slurm").display()
        ));
        let nodes = std::thread::scope(|scope| {
            [1, 2].map(|number| scope.spawn(move || Self::start_node(number))).map(|it| it.join().unwrap())
        });
        wait_until("idle nodes", Self::is_idle);
        assert_has(&shell("slurmd -V"), &Self::release());
        Self { nodes, turn: RwLock::new(()) }
    }

    fn start_node(number: u16) -> Arc<Node> {
        // The jobs crowd one emulated processor, and waiting for it counts as work.
        let config = format!(
            "policy.timeout = {}
             policy.on-busy = 'kill'
             [slurm]
             max-requeues = 1
             avoid-suspect-node = true
             calls-per-minute = 6000
             rule = [{{ partition = ['watched'], policy.on-stall = 'kill' }}]
             [cluster]
             key-file = '/run/key'
             listen = '127.0.0.1:1800{number}'
             node = 'n{number}'
             addresses = {{ n1 = '127.0.0.1:18001', n2 = '127.0.0.1:18002' }}",
            seconds(limit())
        );
        let node = Node::down_at(format!("/run/iostall-n{number}/socket").into(), Scratch::default(), &config);
        node.start(&[]);
        node
    }

    pub fn is_idle() -> bool {
        std::thread::sleep(Duration::from_millis(500));
        finish(Command::new("sinfo").args(["-h", "-pmain", "-o%t %D"])).stdout == "idle 2\n"
    }
}

/// A folder from which the user submits. In scripts `$L` is the timeout in seconds, and `beat N` writes for N of them.
pub struct Desk(pub Scratch);

impl Desk {
    pub fn new() -> Self {
        let dir = Scratch::default();
        dir.script(
            "beat",
            "end=$(($(date +%s) + $1 * L)); while [ $(date +%s) -lt $end ]; do echo >> beats; sleep 1; done",
        );
        Self(dir)
    }

    pub fn spawn(&self, script: &str) -> Running {
        // Jobs that all start at once can keep each other silent for a whole timeout.
        static QUEUE: Mutex<()> = Mutex::new(());
        let _turn = QUEUE.lock();
        std::thread::sleep(span(1.0));
        let mut command = Command::new("sh");
        command.args(["-c", script]).uid(ANN).gid(ANN).current_dir(self.0.path()).env("HOME", self.0.path());
        Running::start(
            command
                .env("L", limit().as_secs().to_string())
                .env("PATH", format!("{}:/opt/bin:/usr/bin:/bin", self.0.path().display())),
        )
    }

    pub fn sbatch(self, flags: &str, script: &str) -> Batch {
        self.0.write("job", format!("#!/bin/bash\n{script}\n"));
        let id = self.spawn(&format!("sbatch --parsable -o out {flags} job")).finish().ok().trim().to_owned();
        Batch { id, dir: self.0 }
    }
}

/// The cgroups of all jobs, which Slurm 26.05 names by SLUID and older releases by ID.
pub fn job_cgroups() -> String {
    // A cgroup may vanish while it is listed.
    shell("find /sys/fs/cgroup -type d -name 'job_*' -o -regex '.*slurmstepd.scope/s[0-9A-Z]*' || true")
}

pub fn sbatch(flags: &str, script: &str) -> Batch {
    Desk::new().sbatch(flags, script)
}

pub struct Batch {
    pub id: String,
    pub dir: Scratch,
}

impl Batch {
    pub fn show(&self) -> String {
        shell(&format!("scontrol show job {}", self.id))
    }

    /// Its cgroups that are left on any node.
    pub fn cgroups(&self) -> Vec<String> {
        // `scontrol show job` leaves the SLUID out.
        let log = std::fs::read_to_string("/share/slurmctld.log").unwrap();
        let is_its = |name: &str| {
            name == format!("job_{}", self.id) || log.contains(&format!("JobId={} SLUID={name} ", self.id))
        };
        job_cgroups().lines().filter(|path| path.rsplit('/').next().is_some_and(is_its)).map(String::from).collect()
    }

    /// Waits for every task or component to end, and returns their states.
    pub fn end(&self) -> String {
        wait_for(&format!("job {} to end", self.id), || {
            // Slurm's commands are dear under emulation, and the hooks' files show that the job still runs.
            let is_spooled =
                |node| std::path::Path::new(&format!("/run/iostall-{node}/socket.jobs/{}.json", self.id)).exists();
            if ["n1", "n2"].into_iter().any(is_spooled) {
                return None;
            }
            std::thread::sleep(span(1.0));
            let states = shell(&format!("squeue -h -t all -j {} -o %T -S i", self.id));
            states
                .lines()
                .all(|state| ["COMPLETED", "FAILED", "CANCELLED"].contains(&state))
                .then(|| states.trim().replace('\n', " "))
        })
    }

    #[track_caller]
    pub fn completes(&self) {
        assert!(self.end().split(' ').all(|state| state == "COMPLETED"), "{}", self.dir.read("out"));
    }

    #[track_caller]
    pub fn is_killed(&self) {
        assert_eq!(self.end(), "FAILED", "{}", self.dir.read("out"));
        assert_has(&self.dir.read("out"), "Killing it");
    }

    /// Its script created `survived`, and then hung.
    #[track_caller]
    pub fn survives_until_it_hangs(&self) {
        self.is_killed();
        assert!(self.dir.has("survived"), "{}", self.dir.read("out"));
    }
}

/// The end of a script, for `survives_until_it_hangs`.
pub const THEN_HANG: &str = "; touch survived; sleep 1000";
