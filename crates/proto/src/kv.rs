//! Keys, queues and waits, and the requests and replies that PyTorch's TCPStore has for them.

pub(crate) mod keyspace;
pub mod reply;
pub(crate) mod reply_cache;
pub mod request;
pub(crate) mod waits;
