//! Measures a job's work as `evidence/work` does: over whole periods, and with a profile if a thread was busy.

use super::facts::{Facts, Kind};
use crate::{MonotonicTime, Reading, Work, WorkOrder};

pub struct Meter {
    started: MonotonicTime,
    period_started: MonotonicTime,
    profile_started: Option<MonotonicTime>,
    /// In the period that led to the profile.
    has_spun: bool,
    on_processor: Option<Work>,
    otherwise: Option<Reading<Work>>,
}

/// What a sample was asked for.
#[derive(Clone, Copy)]
pub struct Request {
    pub order: Option<WorkOrder>,
    pub for_report: bool,
}

impl Meter {
    pub fn read(
        meter: &mut Option<Self>,
        Request { order, for_report }: Request,
        facts: &Facts,
        node: usize,
        now: MonotonicTime,
    ) -> Option<Reading<Work>> {
        if meter.as_ref().is_some_and(|it| order.is_none_or(|order| it.started < order.since)) {
            *meter = None;
        }
        let period = order?.period;
        let meter = meter.get_or_insert(Self {
            started: now,
            period_started: now,
            profile_started: None,
            has_spun: false,
            on_processor: None,
            otherwise: None,
        });
        let fills = |kind, since| facts.time_of(kind, node, since, now) * 4 > now.since(since);
        let finished_profile = meter.profile_started.take_if(|since| now >= *since + period / 2);
        if let Some(since) = finished_profile {
            // A thread that was busy and has stopped leaves no samples, and that counts as work.
            let has_spun = meter.has_spun || fills(Kind::Spinning, since);
            let is_spinning = has_spun && !fills(Kind::Computing, since);
            meter.on_processor = Some(if is_spinning { Work::Spinning } else { Work::Computing });
        }
        let since = meter.period_started;
        if now >= since + period * 3 / if for_report { 8 } else { 4 } && meter.profile_started.is_none() {
            meter.period_started = now;
            if fills(Kind::Computing, since) || fills(Kind::Spinning, since) {
                meter.profile_started = Some(now);
                meter.has_spun = fills(Kind::Spinning, since);
                if meter.on_processor == Some(Work::Asleep) {
                    meter.on_processor = None;
                }
            } else if finished_profile.is_none() {
                meter.on_processor = Some(Work::Asleep);
            }
            meter.otherwise = Some(match () {
                () if fills(Kind::Transferring, since) => Reading::Known(Work::Transferring),
                () if fills(Kind::Delegating, since) => Reading::Known(Work::Delegating),
                () if fills(Kind::Waiting, since) => Reading::Known(Work::Waiting),
                () if fills(Kind::UnknownWork, since) => Reading::Unknown("an accelerator cannot be read".into()),
                () => Reading::Known(Work::Asleep),
            });
        }
        match (meter.on_processor, meter.otherwise.clone()?) {
            (Some(Work::Computing), _) => Some(Reading::Known(Work::Computing)),
            (on_processor, Reading::Known(Work::Asleep)) => on_processor.map(Reading::Known),
            (None, Reading::Unknown(_)) => None,
            (_, otherwise) => Some(otherwise),
        }
    }
}
