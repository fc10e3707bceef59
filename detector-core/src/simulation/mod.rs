//! Plays a cluster of cores from a seed, and holds what they do against what the jobs truly did.
//! `docs/maintainers/simulation.md` has the rules.
//!
//! | Part | Modules |
//! |---|---|
//! | The truth | `run`, `facts`; made by `submission`, `rules`, `behaviour`, `activity` and `incidents` |
//! | The daemons around the cores | `daemon`, `evidence`, `meter`, `network`, `kills`, `orders` |
//! | The judge | `oracle` |
//! | The machinery | `cluster`, `agenda`, `random`, `log`, `tally` |

mod activity;
mod agenda;
mod behaviour;
mod cluster;
mod daemon;
mod evidence;
mod facts;
mod incidents;
mod kills;
mod log;
mod meter;
mod network;
mod oracle;
mod orders;
mod random;
mod rules;
mod run;
mod submission;
mod tally;
mod tests;
