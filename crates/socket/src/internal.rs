//! What the other Musterpoint crates need from this one. It is not API.

pub use crate::family::order_addresses;
pub use crate::options::{open_with_all_options, open_with_buffer_sizes};
pub use crate::parse::url::Url;
pub use crate::parse::{destinations, with_default_port};
