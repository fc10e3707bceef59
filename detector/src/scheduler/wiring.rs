//! The one place that lists the schedulers.

use super::interface::Scheduler;
use super::{slurm, standalone};
use crate::conventions::Conventions;

pub const CONVENTIONS: Conventions = Conventions(&[slurm::CONVENTIONS]);

/// Each with its default configuration.
pub fn all() -> Vec<Box<dyn Scheduler>> {
    vec![Box::new(standalone::Standalone), Box::new(slurm::Slurm::default()), Box::<Kubernetes>::default()]
}

#[cfg(feature = "kubernetes")]
use super::kubernetes::Kubernetes;

/// Stands in for it in a build that leaves it out.
#[cfg(not(feature = "kubernetes"))]
#[derive(Default)]
struct Kubernetes;

#[cfg(not(feature = "kubernetes"))]
impl Scheduler for Kubernetes {
    fn table(&self) -> Option<&'static str> {
        Some("kubernetes")
    }

    fn configure(&mut self, table: Option<toml::de::ValueDeserializer>) -> Result<(), toml::de::Error> {
        let advice = "this build has no [kubernetes]: use the image, or build with --features kubernetes";
        table.map_or(Ok(()), |_| Err(serde::de::Error::custom(advice)))
    }
}
