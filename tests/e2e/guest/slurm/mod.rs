//! Debian's Slurm, with two nodes that each have their own daemon. Every job is an ordinary user's.

mod administration;
mod cluster;
mod notices;
mod one_node;
mod runs;
mod two_nodes;
