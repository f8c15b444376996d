use std::time::Duration;

use musterpoint::socket::internal::destinations;
use musterpoint::{Connector, EndpointList};

use crate::failure::Result;
use crate::options::duration;

/// Wait until a TCP service accepts connections, or explain what each address did
#[derive(clap::Args)]
#[command(after_help = "Example:\n  musterpoint probe localhost:5432 --timeout 1m && ./run-tests")]
pub(crate) struct Args {
    /// The service, as HOST:PORT, or a list of which any one will do
    #[arg(value_parser = |text: &str| destinations(text))]
    endpoint: EndpointList,
    /// How long to keep trying
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    timeout: Duration,
}

pub(crate) async fn probe(args: Args) -> Result {
    let connector = Connector::new().timeout(args.timeout);
    let peer =
        connector.connect_with(args.endpoint, |stream| async move { stream.peer_addr() }).await?;
    crate::print(format!("connected to {peer}\n"))
}
