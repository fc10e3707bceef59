//! What a job is doing, and the one thing that its owner can type if it is healthy. That stands in backticks.

use detector_client::duration::format;
use detector_client::policy::{Outcome, Policy, glob};
use detector_client::protocol::{Activity, Cause, Reason};
use detector_client::text::plain;
use detector_core::Verdict;

use super::{suggested_timeout, waits};
use crate::evidence::content::{RecentIo, Source};
use crate::evidence::{Buffer, Resource, WorkDetails};

const SOURCES_NAMED: usize = 4;
/// A process that uses more files makes their names up, and is better left out as a whole.
const MOST_FILES_OF_PROCESS: usize = 2;
const MOST_GLOBS: usize = 4;

/// What the evidence shows of a job at a warning or a verdict.
pub struct Situation<'a> {
    pub policy: &'a Policy,
    /// What the owner types before a policy key.
    pub key_prefix: &'a str,
    pub waits_for: Option<&'a Resource>,
    pub work: &'a WorkDetails,
    pub why_unknown: Option<&'a str>,
    /// Within the timeout.
    pub io: RecentIo,
}

fn keep_one_of_each(globs: &mut Vec<String>) {
    globs.sort();
    globs.dedup();
}

/// A colon and the list, or nothing.
pub(super) fn list(sources: &[Source]) -> String {
    let mut named: Vec<String> = Vec::new();
    let is_named_anyway = |run: &Source| sources.iter().any(|it| !it.is_run() && it.process == run.process);
    for source in sources.iter().filter(|it| !it.is_run() || !is_named_anyway(it)).map(|it| plain(&it.describe())) {
        if !named.contains(&source) {
            named.push(source);
        }
    }
    if named.len() > SOURCES_NAMED {
        named.splice(SOURCES_NAMED.., ["and more".into()]);
    }
    if named.is_empty() { String::new() } else { format!(": {}", named.join(", ")) }
}

impl Situation<'_> {
    /// What to type so that a job with the same trickle is killed.
    pub(super) fn cure_for_idleness(&self) -> String {
        match self.globs_for_noise() {
            Some(globs) => format!("add `{}ignore={}`", self.key_prefix, globs.join(":")),
            None => format!("add `{}on-idle=kill`", self.key_prefix),
        }
    }

    /// `None` unless they leave out all of its recent I/O, and neither its main program nor the output of that.
    fn globs_for_noise(&self) -> Option<Vec<String>> {
        let main = self.work.main.as_ref()?;
        let spares_main =
            |it: &String| !main.outputs.iter().chain([&main.name]).any(|name| glob::matches(it, name.as_bytes()));
        let mut globs = Vec::new();
        for source in &self.io.counted {
            let of_process = self.io.counted.iter().filter(|other| other.process == source.process);
            let mut files: Option<Vec<String>> = of_process.map(|it| it.glob_for_file().filter(spares_main)).collect();
            files.iter_mut().for_each(keep_one_of_each);
            let files = files.filter(|files| files.len() <= MOST_FILES_OF_PROCESS);
            globs.extend(files.or_else(|| Some(vec![source.glob_for_process().filter(spares_main)?]))?);
        }
        keep_one_of_each(&mut globs);
        (1..=MOST_GLOBS).contains(&globs.len()).then_some(globs)
    }

    /// The verdict goes by the `launch-timeout`, which a job has for its first match if that is the longer limit.
    pub(super) fn awaits_first_match(&self, verdict: &Verdict) -> bool {
        let is_launch_limit = self.policy.launch_timeout == Some(verdict.limit) && verdict.limit > self.policy.timeout;
        verdict.reason == Reason::NoProgress && is_launch_limit
    }

    /// Whether the activity adds anything to the finding.
    pub(super) fn has_activity(&self, verdict: &Verdict) -> bool {
        let is_measured = match verdict.activity {
            Activity::Unknown => self.why_unknown.is_some(),
            Activity::Progressing => matches!(verdict.reason, Reason::NoProgress | Reason::FailedToStart),
            _ => true,
        };
        !matches!(verdict.reason, Reason::BlockedInStorage | Reason::FatalOutput | Reason::Idle) && is_measured
    }

    pub(super) fn describe_activity(&self, activity: Activity) -> String {
        let who = self.work.process.as_deref().map_or("it".into(), plain);
        match (activity, &self.work.unflushed) {
            (Activity::Computing, Some(it)) => {
                format!("{who} is computing, and {} is open but has not grown", plain(&it.file))
            }
            (Activity::Computing, None) => format!("{who} is computing"),
            (Activity::Transferring, _) => "it is moving data over sockets, pipes or RDMA".into(),
            (Activity::Delegating, _) => "it is waiting for work that runs elsewhere".into(),
            (Activity::Waiting, _) => "it is waiting for something outside that is alive".into(),
            (Activity::Spinning, _) => format!("{who} is spinning in a wait, or in a loop that gets nowhere"),
            (Activity::Asleep, Some(it)) => format!("it is asleep, and {} is open but has not grown", plain(&it.file)),
            (Activity::Asleep, None) => "it is asleep".into(),
            (Activity::Repeating, _) => "it is not working".into(),
            (Activity::Progressing, _) => "it is doing other I/O".into(),
            (Activity::Unknown, _) => {
                format!(
                    "it cannot be told whether it is working{}",
                    self.why_unknown.map_or_else(String::new, |why| format!(" ({})", plain(why)))
                )
            }
        }
    }

    /// Why a job whose files grow is called silent.
    pub(super) fn uncounted(&self, verdict: &Verdict) -> Option<String> {
        let matters = matches!(verdict.reason, Reason::NoIo | Reason::Repeating) && !self.io.uncounted.is_empty();
        matters.then(|| format!("Not counted{}", list(&self.io.uncounted)))
    }

    pub(super) fn advice(&self, verdict: &Verdict) -> Option<String> {
        let finding = waits::finding(&self.work.waits);
        let now = self.has_activity(verdict).then(|| match &finding {
            Some(finding) if verdict.activity == Activity::Asleep => format!("Now it is asleep: {finding}"),
            Some(finding) => format!("Now {}: {finding}", self.describe_activity(verdict.activity)),
            None => format!("Now {}", self.describe_activity(verdict.activity)),
        });
        let cure = (verdict.outcome != Outcome::Report).then(|| format!("If it is healthy, {}", self.cure(verdict)));
        Some([now, self.uncounted(verdict), cure].into_iter().flatten().collect::<Vec<_>>().join(". "))
            .filter(|text| !text.is_empty())
    }

    /// The start of the cure for what it waits for. Flushing its output would not help such a job.
    fn step_against_wait(&self) -> Option<&'static str> {
        waits::finding(&self.work.waits)?;
        Some(match waits::main_link(&self.work.waits)?.cause {
            Cause::Terminal => "give it its input from a file, or ",
            Cause::Stopped => "send that process SIGCONT, or ",
            Cause::FullPipe => "have the pipe read before the writer is waited for, or ",
            Cause::InheritedLock => "start its workers without fork, or ",
            _ if self.work.waits.iter().any(|link| link.deadlock) => "",
            Cause::Server | Cause::NoConnection | Cause::FileLock | Cause::NamedPipe => {
                "run iostall pause before that wait, or "
            }
            _ => "",
        })
    }

    fn cure(&self, verdict: &Verdict) -> String {
        let (longer, prefix) = (format(suggested_timeout(verdict.limit)), self.key_prefix);
        let is_busy = verdict.activity.is_busy() && self.has_activity(verdict);
        match (verdict.reason, &self.work.unflushed) {
            (Reason::BlockedInStorage, _) => format!("add `{prefix}on-blocked=report`"),
            (Reason::Repeating, _) => format!(
                "add `{prefix}on-repeat=notify`, or print a step number: times, durations and rates make no line new"
            ),
            (Reason::Idle, _) => format!("add `{prefix}on-idle=notify`, or run iostall ping"),
            (Reason::FailedToStart, _) => format!("add `{prefix}launch-timeout={longer}`"),
            (_, Some(it)) if it.buffer == Some(Buffer::Fortran) && verdict.activity == Activity::Unknown => {
                format!(
                    "set `GFORTRAN_UNBUFFERED_ALL=y`, so that {} writes {} as it goes",
                    plain(&it.process),
                    plain(&it.file)
                )
            }
            (_, Some(it)) if it.buffer == Some(Buffer::Stdio) && verdict.activity == Activity::Unknown => {
                format!("put `stdbuf -oL` before {}, so that it writes each line", plain(&it.process))
            }
            (_, Some(it)) if is_busy && it.buffer == Some(Buffer::Fortran) => {
                format!("flush it (GFORTRAN_UNBUFFERED_ALL=y does), or add `{prefix}on-busy=report`")
            }
            (_, Some(_)) if is_busy && verdict.activity == Activity::Computing => {
                format!("flush it, or add `{prefix}on-busy=report`")
            }
            _ if is_busy => format!("add `{prefix}on-busy=report`"),
            _ if let Some(step) = self.step_against_wait() => format!("{step}add `{prefix}timeout={longer}`"),
            _ if self.awaits_first_match(verdict) => {
                format!("have it flush its output, or add `{prefix}launch-timeout={longer}`")
            }
            _ => format!(
                "have it flush its output, or run iostall ping or iostall pause {longer}, or add `{prefix}timeout={longer}`"
            ),
        }
    }
}
