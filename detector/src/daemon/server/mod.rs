//! Where clients arrive: the control socket and the HTTP listeners. They have a thread of their own, and each user a
//! bounded share of the engine, so that no client can hold up a verdict.

mod connections;
mod control;
mod http;
mod rate_limit;
mod tenants;

pub use control::{bind_socket, serve_socket};
pub use http::{bind_http, serve_health, serve_metrics, serve_peers};
pub use rate_limit::RateLimit;
pub use tenants::TenantSockets;
