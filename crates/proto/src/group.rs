//! Groups: a fixed number of members that join under one name and run collectives.

pub(crate) mod gathered;
pub mod member;
pub mod message;
pub(crate) mod table;

pub use self::gathered::Gathered;
