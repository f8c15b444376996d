//! The messages. A replica begins each connection by saying whether it is the primary.

use serde::{Deserialize, Serialize};

/// What the replicas are registered as, and elect their primary for.
pub(crate) const NAME: &str = "replicated_kv";

pub(crate) type Write = (String, String);

/// Every write in its order, as the primary with this fence has them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Log {
    pub(crate) fence: u64,
    pub(crate) writes: Vec<Write>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    Get(String),
    Set(Write),
    /// A new primary shuts all earlier ones out, and asks what they have written.
    Fence(u64),
    /// A primary's writes, from this position to the end of its log.
    Append(usize, Log),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Value(Option<String>),
    Acknowledged,
    Log(Log),
    /// The replica has this many of that primary's writes.
    Has(usize),
    /// The replica has heard from a newer primary.
    Fenced,
    Failed(String),
}
