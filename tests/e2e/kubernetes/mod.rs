//! Real daemons and containers' cgroups, with a mock of the API server. `guest::kubernetes` has a real cluster.

mod api_server;
mod cluster;
mod gangs;
mod inside;
mod operators;
mod outages;
mod pods;
mod tenants;
mod traffic;
