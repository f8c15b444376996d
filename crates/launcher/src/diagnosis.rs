//! Finds out which rank is at fault when a job fails, stalls or hangs: evidence in, verdict out.
//!
//! Each launcher answers for its own workers. The round's [`lead`] asks the questions and draws the
//! conclusions. They talk through the relay of the round's store, on one node as on many.
//!
//! ```text
//! a node ── Failed ──► lead ── AskReports ──► every node stops its workers
//!                      lead ◄─ Reports ────── every node
//!                      lead ── Verdict ─────► one node, which fails the round with it
//! ```
//!
//! Only [`cgroup`], [`collect`], [`flight_recorder`], [`sample`] and [`query`] do I/O.

pub(crate) mod blame;
pub(crate) mod cgroup;
pub(crate) mod collect;
pub(crate) mod evidence;
mod finding;
pub(crate) mod flight_recorder;
mod hang;
mod judge;
mod kind;
pub(crate) mod lead;
mod patterns;
pub(crate) mod query;
pub(crate) mod sample;
pub(crate) mod stacks;
mod stall;
pub(crate) mod symptom;
#[cfg(test)]
mod tests;
pub(crate) mod verdict;
