//! The released programs beside the present ones, as on a cluster that is upgraded node by node.

mod clients;
mod two_nodes;
mod upgrade;
