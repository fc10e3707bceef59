//! Jobs that no scheduler announces: `iostall watch` and `iostall run`.

pub mod reaper;

pub use reaper::ReaperArgs;

pub fn cgroup_name(job: &str) -> String {
    format!("iostall-{job}")
}
