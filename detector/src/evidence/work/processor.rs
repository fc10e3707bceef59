//! Tells from a profile whether a busy job is computing or spinning.

use anyhow::{Context as _, Result};
use detector_core::Work;

use super::inspection::ask_about;
use super::loops::{Loops, Suspect};
use super::profile::{FEWEST_SAMPLES, SampledThread};
use crate::evidence::interface::Subject;
use crate::inspect::Task;
use crate::inspect::code::{ProcessCode, SampleCounts, Samples};

/// Shares of one processor, in one thread. A deadlocked MPI rank has none in its own code, and a fiftieth in libc.
const OWN_CODE_SHARE: f64 = 0.05;
const ANY_WORK_SHARE: f64 = 0.15;
/// A thread yields all the time if this share of its samples is in that call. A Python loop around it has more.
const YIELDING_SHARE: f64 = 0.03;
/// A thread does little but poll if this share is in yields, calls on sockets and libraries for collectives.
const POLLING_SHARE: f64 = 0.5;

/// How many samples in a row have shown no work. A job that hardly gets a processor gives only one or two in a period,
/// and those can all fall between its tasks.
#[derive(Default)]
pub struct SpinningStreak(usize);

impl SpinningStreak {
    /// Takes what a period's samples seem to show. Returns what can be said from those so far.
    pub fn add(&mut self, seems: Work, samples: usize) -> Work {
        if seems == Work::Spinning {
            self.0 = self.0.saturating_add(samples);
        } else if samples > 0 {
            self.0 = 0;
        }
        if seems == Work::Spinning && self.0 < FEWEST_SAMPLES { Work::Computing } else { seems }
    }
}

/// What else is known of the job.
#[derive(Clone, Copy)]
pub struct Context {
    pub has_light_work_beside: bool,
    pub holds_gpu: bool,
    /// It has a live library for collectives on that GPU.
    pub has_collective: bool,
}

pub struct Judged {
    pub work: Work,
    /// The name of a process that it is true of.
    pub process: Option<String>,
    /// How many processes have a thread that polls in a library for collectives on GPUs.
    pub polling_proxies: usize,
}

/// `processes` has the sampled threads of each.
pub fn judge(
    subject: &Subject,
    processes: &[Vec<SampledThread>],
    context: Context,
    loops: &mut Loops,
) -> Result<Judged> {
    let samples = |threads: &Vec<SampledThread>| Samples {
        pid: threads[0].thread.pid,
        addresses_by_thread: threads.iter().map(|it| it.addresses.clone()).collect(),
        holds_gpu: context.holds_gpu,
    };
    let found: Vec<Option<ProcessCode>> =
        ask_about(subject, processes.iter().map(samples).collect(), |it| it.pid, Task::Code)
            .context("it is busy, and its code cannot be told apart")?;

    let with_proxy = processes.iter().zip(&found).filter(|(threads, code)| {
        let mut threads = threads.iter().zip(code.iter().flat_map(|it| &it.threads));
        threads.any(|(it, counts)| counts.in_collective > 0 && is_polling_side_thread(it, counts))
    });
    let polling_proxies = with_proxy.count();
    let judged = |work, threads: Option<&[SampledThread]>| {
        Ok(Judged { work, process: threads.map(|it| it[0].thread.process.clone()), polling_proxies })
    };
    let mut suspects = Vec::new();
    for (threads, code) in processes.iter().zip(found) {
        // It was busy and has ended. In doubt, that is work.
        let Some(code) = code.filter(|code| code.threads.len() == threads.len()) else {
            return judged(Work::Computing, Some(threads));
        };
        let is_proxy = |thread, counts| context.has_collective && is_polling_side_thread(thread, counts);
        let others = threads.iter().zip(&code.threads).filter(|(thread, counts)| !is_proxy(thread, counts));
        let (shares, counts): (Vec<f64>, Vec<SampleCounts>) =
            others.map(|(it, counts)| (it.thread.share, *counts)).unzip();
        if !runs_working_code(&counts, &shares) {
            continue;
        }
        // Threads that yield at a barrier, or beside an idle one, can be working with very little memory.
        let yields = code.has_shared_memory && matches!(&code.threads[..], [counts] if yields_by_itself(counts));
        let may_get_nowhere = yields || threads.iter().all(|it| it.may_loop);
        if context.has_light_work_beside || !may_get_nowhere {
            return judged(Work::Computing, Some(threads));
        }
        suspects.push(Suspect { threads, yields });
    }
    let example = suspects.first().map(|it| it.threads).or(processes.last().map(Vec::as_slice));
    judged(if loops.get_nowhere(subject, &suspects) { Work::Spinning } else { Work::Computing }, example)
}

fn is_polling_side_thread(sampled: &SampledThread, counts: &SampleCounts) -> bool {
    sampled.thread.tid != sampled.thread.pid && mostly_polls(counts)
}

/// As NCCL's proxy thread does. Where that is linked into a program without symbols, its code looks like the user's.
fn mostly_polls(counts: &SampleCounts) -> bool {
    let all = total(counts);
    // A thread that launches collectives spends time in their library too, but has code of its own besides.
    let in_collective = if f64::from(counts.own) < OWN_CODE_SHARE * all { counts.in_collective } else { 0 };
    let polling = counts.yields + counts.in_socket_calls + in_collective;
    all >= FEWEST_SAMPLES as f64 && f64::from(polling) >= POLLING_SHARE * all
}

fn total(counts: &SampleCounts) -> f64 {
    [counts.own, counts.system, counts.wait, counts.wait_library, counts.yields].map(f64::from).iter().sum()
}

/// `shares` says how much of the period before each thread was runnable.
fn runs_working_code(threads: &[SampleCounts], shares: &[f64]) -> bool {
    let (mut own, mut system, mut all, mut all_shares) = (0.0, 0.0, 0.0, 0.0);
    for (counts, &share) in threads.iter().zip(shares) {
        // Threads can take turns at the work. But many that spin must not add up to one that works.
        own += f64::from(counts.own);
        system += f64::from(counts.system);
        all += total(counts);
        all_shares = f64::min(all_shares + share, 1.0);
        if is_work(counts.own.into(), counts.system.into(), total(counts), share)
            || is_work(own, system, all, all_shares)
        {
            return true;
        }
    }
    false
}

/// `own` and `system` are how many of `all` samples were in such code.
fn is_work(own: f64, system: f64, all: f64, share: f64) -> bool {
    if all < FEWEST_SAMPLES as f64 {
        // It was busy and has stopped, or hardly gets to run. In doubt, that is work.
        return share >= ANY_WORK_SHARE && (all == 0.0 || own + system > 0.0);
    }
    share * own / all >= OWN_CODE_SHARE || share * (own + system) / all >= ANY_WORK_SHARE
}

/// A working MPI rank yields too, but from inside its library.
fn yields_by_itself(counts: &SampleCounts) -> bool {
    let all = total(counts);
    all >= FEWEST_SAMPLES as f64 && counts.wait_library == 0 && f64::from(counts.yields) >= YIELDING_SHARE * all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_good_share_outside_wait_code_is_work() {
        let cases = [
            ("deadlocked", [0, 2, 98], 1.0, false),
            ("bound by communication", [39, 3, 58], 1.0, true),
            ("copying memory", [1, 99, 0], 1.0, true),
            ("housekeeping beside a spinning thread", [40, 20, 40], 0.06, false),
            ("throttled", [1, 0, 2], 1.0, true),
            ("throttled and deadlocked", [0, 0, 3], 1.0, false),
            ("finished", [0, 0, 0], 1.0, true),
        ];
        for (name, [own, system, wait_library], share, works) in cases {
            let counts = SampleCounts { own, system, wait_library, ..SampleCounts::default() };
            assert_eq!(runs_working_code(&[counts], &[share]), works, "{name}");
        }
    }

    #[test]
    fn a_starved_job_is_spinning_only_after_enough_samples_in_a_row() {
        use Work::{Computing, Spinning};
        let mut streak = SpinningStreak::default();
        let periods = [(Spinning, 6), (Computing, 1), (Spinning, 6), (Computing, 0), (Spinning, 4), (Spinning, 1)];
        let found = periods.map(|(seems, samples)| streak.add(seems, samples));
        assert_eq!(found, [Computing, Computing, Computing, Computing, Spinning, Spinning]);
        assert_eq!(SpinningStreak::default().add(Spinning, 300), Spinning);
    }

    #[test]
    fn a_thread_that_works_between_its_collectives_is_no_proxy() {
        let counts = |own| SampleCounts { own, wait_library: 55, in_collective: 55, ..SampleCounts::default() };
        assert_eq!([counts(1), counts(45)].map(|it| mostly_polls(&it)), [true, false]);
    }

    #[test]
    fn only_yields_from_the_programs_own_code_are_a_loop_that_yields() {
        let counts = |yields, wait_library| SampleCounts { own: 200, yields, wait_library, ..SampleCounts::default() };
        assert_eq!([counts(30, 0), counts(30, 5), counts(2, 0)].map(|it| yields_by_itself(&it)), [true, false, false]);
    }
}
