//! Asks whichever gRPC server is up first for its health: `tonic_client [ENDPOINT[,ENDPOINT…]]`

use futures::TryFutureExt;
use hyper_util::rt::TokioIo;
use musterpoint::{EndpointList, connect_any};
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let seeds: EndpointList =
        std::env::args().nth(1).unwrap_or("localhost:50051".into()).parse()?;

    // The URI only fills the `:authority` header. tonic calls this again after a lost connection.
    let connector = tower::service_fn(move |_uri| connect_any(seeds.clone()).map_ok(TokioIo::new));
    let channel =
        Channel::from_static("http://localhost").connect_with_connector(connector).await?;

    let reply = HealthClient::new(channel).check(HealthCheckRequest::default()).await?;
    println!("{}", reply.get_ref().status().as_str_name());
    Ok(())
}
