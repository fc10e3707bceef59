//! Whether the figures in a line have changed only as a clock would. A figure that moves at another pace is the job's data,
//! such as the time that a step took, or a simulation's own time.

use std::hash::Hash;

use detector_core::MonotonicTime;

use super::mask::{Figure, Kind};
use super::memory::Memory;

/// The seconds that may pass between a program's look at its clock and its write.
const DELAY: f64 = 0.5;
/// A loop that counts its sleeps falls behind the clock by up to this share.
const DRIFT: f64 = 0.1;
/// A clock that has agreed for this many times its precision is compared afresh, so that `DRIFT` does not add up.
const RESTART_AFTER: f64 = 10.0;
/// A time of day goes back by this many seconds, or twice as many, at noon or midnight.
const HALF_A_DAY: f64 = 12.0 * 3600.0;
/// A line's tracks take the memory of this many hashes, and more.
const WEIGHT: usize = 4;

#[derive(Default)]
pub struct Clocks(Memory<Box<[Track]>>);

/// One figure of one line, over time.
#[derive(Clone)]
struct Track {
    last: Figure,
    /// How far it has moved since this time. Single steps would not do: those of a fast job are all within `DELAY`.
    moved: f64,
    since: MonotonicTime,
}

impl Clocks {
    pub fn share_among(&mut self, job_count: usize) {
        self.0.share_among(job_count, WEIGHT);
    }

    /// Whether the passing of time explains all that has changed since the line was last seen. Also remembers the figures.
    pub fn explain(&mut self, line: impl Hash, pid: u32, figures: &[Figure], at: MonotonicTime) -> bool {
        let (of_process, of_job) = (self.0.key((&line, pid)), self.0.key(&line));
        if let Some(tracks) = self.0.get(of_process) {
            return follow(tracks, figures, at);
        }
        let Some(tracks) = self.0.get(of_job) else {
            self.0.insert(of_job, start(figures, at));
            return false;
        };
        if follow(tracks, figures, at) {
            return true;
        }
        // Ranks that began to wait at different times print the same line, each with a clock of its own.
        self.0.insert(of_process, start(figures, at));
        false
    }
}

fn start(figures: &[Figure], at: MonotonicTime) -> Box<[Track]> {
    figures.iter().map(|&last| Track { last, moved: 0.0, since: at }).collect()
}

fn follow(tracks: &mut Box<[Track]>, figures: &[Figure], at: MonotonicTime) -> bool {
    let is_explained =
        tracks.len() == figures.len() && tracks.iter_mut().zip(figures).all(|(track, it)| track.follow(*it, at));
    if !is_explained {
        *tracks = start(figures, at);
    }
    is_explained
}

impl Track {
    fn follow(&mut self, figure: Figure, at: MonotonicTime) -> bool {
        let before = std::mem::replace(&mut self.last, figure);
        if (figure.kind == Kind::Rate) != (before.kind == Kind::Rate) {
            return false;
        }
        if figure.value == before.value {
            return true;
        }
        // While a bar stands still, its rate falls and its estimate grows.
        let change = figure.value - before.value;
        if figure.kind == Kind::Rate {
            return figure.is_estimate && change < 0.0;
        }
        if figure.is_estimate && change > 0.0 {
            self.restart(at);
            return true;
        }
        self.moved += if change < -HALF_A_DAY / 2.0 { change.rem_euclid(HALF_A_DAY) } else { change };
        let passed = at.since(self.since).as_secs_f64();
        let units: &[f64] = if figure.kind == Kind::MinutesOrHours { &[1.0, 60.0] } else { &[1.0] };
        for unit in units {
            let precision = figure.resolution.max(before.resolution) * unit + DELAY;
            if (self.moved * unit - passed).abs() <= precision + passed * DRIFT {
                if passed > precision * RESTART_AFTER {
                    self.restart(at);
                }
                return true;
            }
        }
        false
    }

    fn restart(&mut self, at: MonotonicTime) {
        self.moved = 0.0;
        self.since = at;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::lines::Line;
    use super::super::lines::tests::header;
    use super::super::novelty::Novelty;

    /// The times at which lines were new. Each is written at a time in seconds, by a process. `\r` starts a redrawn one.
    fn times_of_news(lines: impl IntoIterator<Item = (f64, u32, String)>) -> Vec<f64> {
        let (mut novelty, mut times) = (Novelty::default(), Vec::new());
        novelty.share_among(1);
        for (at, pid, text) in lines {
            let header = header((at * 1e9) as u64, pid);
            let line = Line { is_redrawn: text.starts_with('\r'), ..Line::whole(&header, text.as_bytes()) };
            if novelty.is_new_line(&line, None) {
                times.push(at);
            }
        }
        times
    }

    fn hours(seconds: f64) -> String {
        let whole = seconds as u64;
        format!("{:02}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60)
    }

    /// As tqdm has it.
    fn short(seconds: f64) -> String {
        if seconds < 3600.0 { hours(seconds)[3..].into() } else { hours(seconds) }
    }

    fn of_day(seconds: f64) -> String {
        hours((seconds + 86_000.0) % 86_400.0)
    }

    /// What hung jobs write after this many seconds.
    const HUNG: [fn(f64) -> String; 11] = [
        |t| format!("{},{:03} no answer yet", of_day(t), (t.fract() * 1000.0) as u32),
        |t| format!("[Fri Dec 25 {} 2026] waiting", of_day(t)),
        |t| format!("{} waiting", &hours(t)[..5]),
        |t| format!("still waiting after {} seconds", (t * 0.97) as u64),
        |t| format!("waiting for {}m{}s, timeout 30 min", t as u64 / 60, t as u64 % 60),
        |t| format!("waited {} minutes", t as u64 / 60),
        |t| format!("\r 60%|### | 60/100 [{}<{}, {:.2}s/it]", short(t), short(t / 1.5), t / 60.0),
        |t| format!("\r60it [{}, {:.2}it/s]", short(t), 60.0 / t),
        |t| format!("\r[##  ] | 12% Completed | {}min {:4.1}s", t as u64 / 60, t % 60.0),
        |t| format!("\r 25 4000k 25 1000k 0 0 0 0 {} {} {} 0", hours(t * 4.0), hours(t), hours(t * 3.0)),
        |t| format!("fetching 1.0/4.2 GB {:.1} kB/s eta {}s", 1e6 / t, (t * 3.2) as u64),
    ];

    /// What healthy jobs write, given the time, the number of the step, and a measurement between 0.8 and 1.2.
    const HEALTHY: [fn(f64, f64, f64) -> String; 7] = [
        |_, _, measured| format!("run finished in {measured:.6} s"),
        |t, _, measured| format!("{} request took {:.3}ms", of_day(t), measured * 100.0),
        |t, _, measured| format!("{} copied at {measured:.6} GB/s", of_day(t)),
        |t, step, _| format!("{} copied at {:.6} GB/s", of_day(t), 100.0 / step),
        |_, step, _| format!("Time = {:.3}s", step * 0.005),
        |t, _, _| format!("{} model time {}", of_day(t), hours(t * 30.0)),
        |t, _, _| format!("\r12% [{}<{}]", hours(t), hours(90_000.0 - t * 2.0)),
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_line_whose_figures_move_with_the_clock_is_a_repeat(
            kind in 0..HUNG.len(),
            spacing in prop_oneof![0.3..2.0, 2.0..120.0],
            delays in prop::collection::vec(0.0..0.3, 100),
            has_new_processes: bool,
        ) {
            let times: Vec<f64> = (0..100).map(|turn| 1.0 + f64::from(turn) * spacing).collect();
            let pids = (1..).map(|turn| if has_new_processes { turn } else { 1 });
            let lines = times.iter().zip(&delays).zip(pids).map(|((&t, delay), pid)| (t + delay, pid, HUNG[kind](t)));
            let news = times_of_news(lines);
            prop_assert_eq!(news, [times[0] + delays[0]]);
        }

        #[test]
        fn a_line_with_a_figure_of_its_own_pace_is_new_within_seconds(
            kind in 0..HEALTHY.len(),
            spacing in prop_oneof![0.02..1.0, 1.0..100.0f64],
            measured in prop::collection::vec(0.8..1.2, 300),
        ) {
            let line = |(step, measured): (u32, f64)| {
                let t = f64::from(step) * spacing;
                (t, 1, HEALTHY[kind](t, step.into(), measured))
            };
            let mut news = times_of_news((1..).zip(measured).map(line));
            news.push(300.0 * spacing);
            prop_assert!(news.windows(2).all(|it| it[1] - it[0] < 1.01 * spacing + 2.0), "{news:?}");
        }
    }

    #[test]
    fn ranks_that_began_to_wait_at_different_times_each_have_a_clock() {
        let line = |turn: u32| (f64::from(turn), turn % 3, format!("waiting for {}s", turn + turn % 3 * 100));
        assert!(times_of_news((0..100).map(line)).iter().all(|&at| at < 9.0));
    }

    #[test]
    fn a_clock_that_turns_into_data_is_new_however_long_it_has_run() {
        let line = |t: u32| (f64::from(t), 1, format!("Time = {}.0s", t.min(10_000) + t.saturating_sub(10_000) * 2));
        assert!(times_of_news((0..10_005).map(line)).last() > Some(&10_000.0));
    }
}
