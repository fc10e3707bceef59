//! Prints each job's results, and the totals beside their targets.

use crate::corpus::Kind;
use crate::judge::{Blame, Outcome, Policy, Score};

/// `scores` has each job's results next to each other.
pub fn print(scores: &[Score]) {
    let policies: Vec<Policy> =
        Policy::ALL.into_iter().filter(|&policy| scores.iter().any(|score| score.policy == policy)).collect();
    row("job", "label", "kind", policies.iter().map(|policy| format!("{} policy", policy.name())));
    for results in scores.chunk_by(|a, b| a.script.name == b.script.name) {
        let script = results[0].script;
        let label = if script.kind.is_hung() { "hung" } else { "healthy" };
        row(&script.name, label, script.kind.name(), results.iter().map(cell));
    }
    for policy in policies {
        let scores: Vec<&Score> = scores.iter().filter(|score| score.policy == policy).collect();
        match policy {
            Policy::Default => default_totals(&scores),
            Policy::OnRepeatKill => on_repeat_kill_totals(&scores),
        }
        let blamed = only(&scores, |it| it.blame.is_some());
        total("kills that named the right line", &blamed, |it| it.blame == Some(Blame::Right), 90);
        total("kills that named no wrong one", &blamed, |it| it.blame != Some(Blame::Wrong), 100);
        let hung = only(&scores, |it| it.cause.is_some());
        total("hangs whose cause was named", &hung, |it| it.cause == Some(Blame::Right), 80);
        total("hangs for which no wrong one was", &hung, |it| it.cause != Some(Blame::Wrong), 100);
        for stalled in only(&scores, |it| it.script.kind == Kind::Stalls) {
            println!("  healthy, but stalls by the promise's definition: {}, {}", stalled.script.name, stalled.outcome);
        }
        let wrong: Vec<&str> = scores.iter().filter(|it| !it.is_right()).map(|it| it.script.name.as_str()).collect();
        println!("  wrong: {}", if wrong.is_empty() { "none".into() } else { wrong.join(", ") });
    }
}

pub fn cell(score: &Score) -> String {
    let blame = match score.blame {
        None => "",
        Some(Blame::Right) => ", right line",
        Some(Blame::Missing) => ", NO LINE",
        Some(Blame::Wrong) => ", WRONG LINE",
    };
    let cause = match score.cause {
        None | Some(Blame::Right) => "",
        Some(Blame::Missing) => ", no cause",
        Some(Blame::Wrong) => ", WRONG CAUSE",
    };
    format!("{}{}{blame}{cause}", if score.is_right() { "" } else { "WRONG: " }, score.outcome)
}

fn row(job: &str, label: &str, kind: &str, results: impl Iterator<Item = String>) {
    let results: String = results.map(|result| format!("{result:36} ")).collect();
    println!("{job:30} {label:8} {kind:15} {}", results.trim_end());
}

fn default_totals(scores: &[&Score]) {
    use Outcome::*;
    println!("\nThe default policy");
    let healthy = only(scores, |it| matches!(it.script.kind, Kind::Healthy(_)));
    total("healthy jobs that finished", &healthy, |it| it.is_right(), 100);
    let killed = only(&healthy, |it| !it.is_right());
    total("of the rest, saved by their warning", &killed, |it| matches!(it.outcome, SavedBy(_)), 100);
    let hung = only(scores, |it| it.script.kind.is_hung());
    println!("  hung jobs killed: {} of {}", only(&hung, |it| matches!(it.outcome, Killed)).len(), hung.len());
    total("silent hangs killed", &only(scores, |it| it.script.kind == Kind::Silent), |it| it.is_right(), 100);
    total("repeating hangs noticed", &only(scores, |it| it.script.kind == Kind::Repeating), |it| it.is_right(), 100);
}

fn on_repeat_kill_totals(scores: &[&Score]) {
    use Outcome::*;
    println!("\nWith on-repeat=kill");
    let hung = only(scores, |it| it.script.kind.is_hung());
    let rest = only(&hung, |it| !matches!(it.outcome, Killed));
    total(
        "healthy jobs that finished",
        &only(scores, |it| matches!(it.script.kind, Kind::Healthy(_))),
        |it| it.is_right(),
        100,
    );
    total("hung jobs killed", &hung, |it| matches!(it.outcome, Killed), 90);
    let is_caught = |it: &Score| matches!(it.outcome, Reported | Noticed | KilledWithProgress);
    total("of the rest, reported or killed with progress", &rest, is_caught, 100);
}

fn only<'a>(scores: &[&'a Score], is_wanted: impl Fn(&Score) -> bool) -> Vec<&'a Score<'a>> {
    scores.iter().copied().filter(|score| is_wanted(score)).collect()
}

fn total(what: &str, scores: &[&Score], counts: impl Fn(&Score) -> bool, target_percent: usize) {
    let (count, all) = (only(scores, counts).len(), scores.len());
    if let Some(percent) = (100 * count).checked_div(all) {
        let verdict = if percent >= target_percent { "met" } else { "MISSED" };
        println!("  {what}: {count} of {all}, {percent}% (target {target_percent}%: {verdict})");
    }
}
