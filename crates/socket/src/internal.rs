//! What the other Musterpoint crates need from this one. It is not API.

pub use crate::activity::Activity;
#[cfg(unix)]
pub use crate::endpoint::{endpoint_of_unix, unix_address};
pub use crate::family::order_addresses;
pub use crate::follow::{Listing, Source};
pub use crate::list::MAX_ENDPOINTS;
pub use crate::options::{
    open_with_all_options, open_with_buffer_sizes, or_recv_buffer_size, set_keepalive,
    skip_if_lacking,
};
pub use crate::parse::url::Url;
pub use crate::parse::{
    destinations, destinations_of, endpoints_of, host_and_port, with_default_port,
};
#[cfg(target_os = "linux")]
pub use crate::tcp_info::tcp_info;
