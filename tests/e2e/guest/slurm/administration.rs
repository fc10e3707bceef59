//! The administrator's way from a dry run to enforcement, with slurmdbd and a relay. What the commands print is kept
//! in the guest's `transcript`, from which the guide quotes.

use std::io::Write;
use std::sync::Arc;

use iostall_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

use super::cluster::{Batch, Cluster, limit, sbatch};
use crate::guest::shell;

struct Site {
    cluster: &'static Cluster,
    login: Arc<Node>,
    /// What each node's configuration was at the start.
    configs: [String; 2],
}

fn keep(command: &str, output: &str) {
    let mut file = std::fs::File::options().append(true).create(true).open("/share/transcript").unwrap();
    writeln!(file, "{command}\n{output}").unwrap();
}

impl Site {
    #[track_caller]
    fn run(&self, uid: u32, words: &str) -> Finished {
        let finished = self.login.cli_as(uid, &words.split(' ').collect::<Vec<_>>());
        keep(
            &format!("{} iostall {words}", if uid == 0 { '#' } else { '$' }),
            &format!("{}{}", finished.stdout, finished.stderr),
        );
        finished
    }

    /// Every job is watched, and has no rule but those in `bottom`.
    fn configure(&self, index: usize, top: &str, bottom: &str) {
        let lines =
            self.configs[index].lines().map(|it| if it.trim().starts_with("rule =") { "watch = 'all'" } else { it });
        let (node, reloads) = (&self.cluster.nodes[index], |node: &Node| node.log().matches("reloaded the").count());
        node.dir.write("iostall.toml", format!("{top}\n{}\n{bottom}", lines.collect::<Vec<_>>().join("\n")));
        let before = reloads(node);
        node.signal(Signal::SIGHUP);
        wait_until("the reload", || reloads(node) > before);
    }

    fn wait_for_verdict(&self, job: &Batch) {
        wait_until("a verdict", || self.cluster.nodes.iter().any(|node| !node.events(&job.id, "stalled").is_empty()));
    }

    /// Returns the rule to paste.
    fn dry_run(&self) -> String {
        self.configure(0, "dry-run = true", "");
        assert_has(&self.run(0, "doctor --cluster").exits(1, "").stdout, "n2: unlike most in dry-run, slurm");
        self.configure(1, "dry-run = true", "");
        assert_has(&self.run(0, "doctor --cluster").ok(), "n[1-2]: nothing is killed");

        // It writes until its step has started, which under emulation can take longer than the timeout.
        let script = "srun sh -c 'touch $SLURM_PROCID; sleep 1000' & until [ -e 0 -a -e 1 ]; do beat 1; done; wait";
        let hung = sbatch("-N2 -t 120 -A physics -J hung", script);
        ["0", "1"].iter().for_each(|rank| hung.dir.wait_for(rank));
        let gap = sbatch("-t 120 -A physics -J gap", "beat 1; sleep $((3 * L / 2)); beat 1");
        let steady = sbatch("-p watched -t 120 -A physics -J steady", "beat 2");
        [gap, steady].iter().for_each(Batch::completes);
        self.wait_for_verdict(&hung);
        // So that it has hung for longer than the second of the timeouts that are tried.
        std::thread::sleep(limit() * 2);
        shell(&format!("scancel {}", hung.id));
        assert_eq!(hung.end(), "CANCELLED");
        wait_until("its end", || {
            self.login.history(ANN, &[&hung.id]).first().is_some_and(|it| it["succeeded"] == false)
        });

        self.run(0, &format!("events {}", hung.id)).ok();
        let tried = [1.0, 2.5, 10.0].map(|it| format!("{}s", limit().mul_f64(it).as_secs())).join(",");
        self.run(0, &format!("summary --cluster --since 7d --by partition --try {tried}")).ok();
        let summary = self.login.summary(&["--cluster", "--by", "account", "--try", &tried]);
        let row = &summary["rows"][0];
        assert_eq!(json!([row["name"], row["jobs"], row["stalled"], row["recovered"]]), json!(["physics", 3, 2, 1]));
        let killed = |index: usize| json!([row["try"][index]["healthy_killed"], row["try"][index]["hung_killed"]]);
        assert_eq!([1, 3].map(killed), [json!([1, 1]), json!([0, 1])], "{summary}");
        summary["rule"].as_str().unwrap().to_owned()
    }

    fn brakes(&self) {
        assert_has(
            &self.run(0, "disarm --cluster --for 4h --reason storage-upgrade").ok(),
            "2 of 2 nodes disarmed for 4h",
        );
        assert_has(&self.run(0, "doctor --cluster").ok(), "storage-upgrade, until ");
        let job = sbatch("-t 120 --comment iostall", "sleep 1000");
        self.wait_for_verdict(&job);
        shell("touch /scratch/brake");
        wait_until("the brake", || self.cluster.nodes.iter().all(|node| node.log().contains("the brake is on")));
        assert_has(&self.run(0, "arm --cluster").ok(), "/scratch/brake exists");
        std::thread::sleep(limit() * 2);
        assert_has(&job.show(), "JobState=RUNNING");
        shell("rm /scratch/brake");
        job.is_killed();
    }

    fn enforcement(&self) {
        let job = sbatch(
            "-N2 -t 120 -A physics -J train --array 4-5",
            "[ $SLURM_ARRAY_TASK_ID = 5 ] || srun sh -c 'echo start; touch ready; sleep 1000'",
        );
        let task = format!("{}_4", job.id);
        job.dir.wait_for("ready");
        self.run(ANN, &format!("pause 1h --job {task}")).ok();
        assert_has(&self.run(ANN, &format!("status {task}")).ok(), &format!("{task}  paused"));
        assert_has(&self.run(ANN, &format!("stacks {task}")).ok(), "ranks 0-1");
        self.run(ANN, &format!("set --job {task} --timeout {}s", limit().as_secs())).ok();
        for words in ["status", "stacks", "resume --job"] {
            self.run(BOB, &format!("{words} {task}")).exits(1, "");
        }
        self.run(ANN, &format!("resume --job {task}")).ok();

        let sacct = format!("sacct -X -P -j {task} -o JobID,State,AdminComment");
        let accounted = wait_for("the accounts", || Some(shell(&sacct)).filter(|it| it.contains("FAILED")));
        keep(&format!("$ {sacct}"), &accounted);
        assert_has(&accounted, " outcome=kill reason=no-io activity=asleep silence=");
        let is_forgotten = || {
            std::thread::sleep(span(1.0));
            shell("squeue -h -t all").is_empty()
        };
        wait_until("Slurm to forget it", is_forgotten);
        assert_has(&self.run(ANN, &format!("report {task}")).ok(), " stalled at ");
        assert_has(&self.run(ANN, &format!("stacks {task}")).ok(), "has ended");
        assert_has(&self.run(ANN, "history").ok(), &task);
        self.run(BOB, &format!("report {task}")).exits(1, "");

        self.run(0, "summary --cluster --by user").ok();
        let saved = self.login.summary(&["--cluster"])["total"]["saved_node_hours"].as_f64().unwrap();
        assert!((5.5..6.0).contains(&saved), "three nodes had nearly two hours left: {saved}");
        let series = "iostall_node_seconds_total{partition=\"main\",kind=\"saved\"}";
        let counted: f64 = self.cluster.nodes.iter().filter_map(|node| node.metric(series)).sum();
        assert!((counted / 3600.0 - saved).abs() < 0.01, "{counted}");
    }

    fn rules(&self) {
        let rules = "[[slurm.rule]]\nreservation = ['course']\npolicy.timeout = '3h'\n\
                     [[slurm.rule]]\nmin-nodes = 2\npolicy.timeout = '2h'";
        (0..2).for_each(|index| self.configure(index, "", rules));
        let timeout_with = |flags: &str| {
            let job = sbatch(flags, "sleep 1000");
            let status = wait_for("the job", || {
                self.cluster.nodes.iter().find_map(|it| it.status(&job.id)["timeout_seconds"].as_f64())
            });
            shell(&format!("scancel {}", job.id));
            job.end();
            status
        };
        assert_eq!(["-N1", "-N2"].map(timeout_with), [limit().as_secs_f64(), 7200.0]);
        shell("scontrol create reservation reservationname=course starttime=now duration=60 users=ann nodes=n2");
        assert_eq!(timeout_with("-t 5 --reservation course"), 10_800.0);
    }
}

guest_tests! {
    fn from_a_dry_run_to_enforcement() {
        Cluster::alone(|cluster| {
            shell(&format!("echo bob:x:{BOB}:{BOB}::/scratch:/bin/sh >> /etc/passwd"));
            let configs = cluster.nodes.each_ref().map(|node| node.dir.read("iostall.toml"));
            let site = Site { cluster, login: Node::down(&configs[0]), configs };
            site.run(ANN, "status").exits(1, "ask your administrators");
            site.login.start_relay();
            let rule = site.dry_run();
            (0..2).for_each(|index| site.configure(index, "brake-file = '/scratch/brake'", &rule));
            site.brakes();
            site.enforcement();
            site.rules();
            cluster.nodes[1].kill();
            assert_has(&site.run(0, "disarm --cluster").exits(1, "").stdout, "n2 did not obey");
            assert_has(&site.run(0, "doctor --cluster").exits(1, "").stdout, "FAIL  down           n2");
        });
    }
}
