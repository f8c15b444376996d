use std::time::Duration;

use musterpoint::socket::internal::destinations_of;
use musterpoint::{AnyStream, Connector, EndpointList};

use crate::failure::Result;
use crate::options::duration;

/// Wait until a service accepts connections, or explain what each address did
#[derive(clap::Args)]
#[command(after_help = "Example:\n  musterpoint probe localhost:5432 --timeout 1m && ./run-tests")]
pub(crate) struct Args {
    /// The service, as HOST:PORT or unix:PATH, or a list of which any one will do
    #[arg(value_parser = |text: &str| destinations_of::<AnyStream>(text))]
    endpoint: EndpointList,
    /// How long to keep trying
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    timeout: Duration,
}

pub(crate) async fn probe(args: Args) -> Result {
    let connector = Connector::new().timeout(args.timeout);
    let name = async |stream: AnyStream, endpoint| match stream.tcp() {
        Some(tcp) => tcp.peer_addr().map(Into::into),
        None => Ok(endpoint),
    };
    let peer = connector.connect_any_with(args.endpoint, name).await?;
    crate::print(format!("connected to {peer}\n"))
}
