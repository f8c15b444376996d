//! axum on an acceptor, with axum's serve loop or with ours.

mod handler;
mod listener;

pub use self::handler::serve_axum;
pub(crate) use self::listener::Waiting;
