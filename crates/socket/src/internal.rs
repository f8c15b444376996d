//! What the other Musterpoint crates need from this one. It is not API.

pub use crate::family::order_addresses;
pub use crate::options::{open_with_all_options, open_with_buffer_sizes, or_recv_buffer_size};
pub use crate::parse::url::Url;
pub use crate::parse::{destinations, host_and_port, with_default_port};
