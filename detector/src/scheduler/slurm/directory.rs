//! Finds nodes with `sinfo`, and a user's jobs with `squeue` and `sacct`.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_client::text::quoted;

use super::job_names::{component_id, is_id, split};
use super::record::ENDED;
use crate::cluster::hostlist;
use crate::scheduler::{Directory, Located, Task};

const TIMEOUT: Duration = Duration::from_secs(20);
/// A process of another group than the user's own is one that they cannot trace, and so cannot make lie.
const NO_GROUP: u32 = 65_534;

pub struct Controller {
    pub search_path: String,
}

impl Controller {
    /// As the user, so that Slurm's own privacy and rate limits apply.
    fn run(&self, uid: u32, words: Vec<String>) -> impl Future<Output = Result<String>> + use<> {
        let mut command = tokio::process::Command::new(&words[0]);
        command.args(&words[1..]).env_clear().env("PATH", &self.search_path).current_dir("/").stdin(Stdio::null());
        command.envs(std::env::var_os("SLURM_CONF").map(|conf| ("SLURM_CONF", conf))).kill_on_drop(true);
        if uid != 0 {
            command.uid(uid).gid(NO_GROUP);
        }
        async move {
            let program = &words[0];
            let output = tokio::time::timeout(TIMEOUT, command.output()).await;
            let output = output.ok().with_context(|| format!("{program} did not answer in time"))?;
            let output = output.with_context(|| format!("{program} cannot be started: set slurm.bin-dir"))?;
            let complaint = String::from_utf8_lossy(&output.stderr);
            let is_empty = complaint.contains("Invalid job id");
            ensure!(output.status.success() || is_empty, "{program} failed: {}", quoted(complaint.trim()));
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        }
    }

    /// `words` must print an ID, the ID that users see, a UID, a state and a host list. None is a user's own text.
    fn locate(&self, uid: u32, id: Option<&str>, mut words: Vec<String>) -> Task<Result<Vec<Located>>> {
        let (job, step) = id.map(split).unzip();
        let job = job.map(|job| component_id(job).map_or(job.to_owned(), |id| id.to_string()));
        words.extend(job.as_ref().map(|job| format!("--jobs={job}")));
        let (output, step) = (self.run(uid, words), step.unwrap_or_default().to_owned());
        Box::pin(async move { parse(&output.await?, uid, job.as_deref(), &step) })
    }
}

impl Directory for Controller {
    fn nodes(&self) -> Task<Result<Vec<String>>> {
        let output = self.run(0, words("sinfo --noheader --all --format=%N"));
        Box::pin(async {
            let lists = output.await?.lines().map(hostlist::expand).collect::<Result<Vec<_>, _>>()?;
            Ok(BTreeSet::from_iter(lists.concat()).into_iter().collect())
        })
    }

    fn is_id(&self, name: &str) -> bool {
        is_id(name)
    }

    fn queued(&self, uid: u32, id: Option<&str>) -> Task<Result<Vec<Located>>> {
        let format = "--Format=JobID:|,JobArrayID:|,UserID:|,State:|,NodeList:";
        let whose = if uid == 0 || id.is_some() { String::new() } else { format!("--user={uid}") };
        self.locate(uid, id, words(&format!("squeue --noheader --all --states=all {format} {whose}")))
    }

    fn accounted(&self, uid: u32, id: Option<&str>, days: u64) -> Task<Result<Vec<Located>>> {
        let flags = "--noheader --parsable2 --allocations --duplicates --format=JobIDRaw,JobID,UID,State,NodeList";
        let whose = if uid == 0 { "--allusers".into() } else { format!("--uid={uid}") };
        let since = if id.is_some() { String::new() } else { format!("--starttime=now-{days}days") };
        self.locate(uid, id, words(&format!("sacct {flags} {whose} {since}")))
    }
}

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

/// Leaves out others' jobs, and the other components of a heterogeneous job that was `asked` for.
fn parse(output: &str, uid: u32, asked: Option<&str>, step: &str) -> Result<Vec<Located>> {
    let mut found = Vec::new();
    for row in output.lines().filter(|row| !row.trim().is_empty()) {
        let fields: Vec<&str> = row.split('|').map(str::trim).collect();
        let [id, shown, owner, state, nodes] =
            fields.try_into().ok().with_context(|| format!("cannot read Slurm's output {}", quoted(row)))?;
        let is_asked = asked.is_none_or(|it| [id, shown, shown.split('_').next().unwrap_or_default()].contains(&it));
        if is_asked && (uid == 0 || owner == uid.to_string()) {
            found.push(Located {
                job: format!("{id}{step}"),
                alias: (shown != id && is_id(shown)).then(|| format!("{shown}{step}")),
                nodes: if ["None assigned", "(null)"].contains(&nodes) { Vec::new() } else { hostlist::expand(nodes)? },
                has_ended: ENDED.iter().any(|ended| state.starts_with(ended)),
            });
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_finds_only_their_own_jobs_by_either_id() {
        let output = "6|5_0|7|CANCELLED by 7|n[1-2]\n5|5_[1-9]|7|PENDING|None assigned\n8|8|9|RUNNING|n3\n";
        let jobs = |uid, asked| parse(output, uid, asked, "").unwrap().into_iter().map(|it| it.job).collect::<String>();
        assert_eq!(
            [None, Some("5"), Some("6"), Some("5_0"), Some("8")].map(|it| jobs(7, it)),
            ["65", "65", "6", "6", ""]
        );
        assert_eq!(jobs(0, None), "658");
        let (job, alias, nodes) = ("6.1".into(), Some("5_0.1".into()), vec!["n1".into(), "n2".into()]);
        assert_eq!(parse(output, 7, Some("6"), ".1").unwrap(), [Located { job, alias, nodes, has_ended: true }]);
        assert!(parse("slurm_load_jobs error", 7, None, "").is_err());
    }
}
