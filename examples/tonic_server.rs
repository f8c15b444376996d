//! gRPC's standard health service on an acceptor: `tonic_server [ENDPOINT]`
//!
//! `tonic-health` comes with its generated code, so building this needs no `protoc`.

use std::time::Duration;

use futures::{FutureExt, TryStreamExt};
use musterpoint::{Acceptor, shutdown_signal};

/// tonic itself would wait for ever on a stream that never ends.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let stop = shutdown_signal()?.shared();
    let endpoint = std::env::args().nth(1).unwrap_or("localhost:50051".into());
    let acceptor = Acceptor::bind_any(endpoint).await?;
    println!("listening on {}", acceptor.local_endpoints()[0]);

    let (_reporter, health) = tonic_health::server::health_reporter();
    let incoming = acceptor.into_stream().map_ok(|(stream, _peer)| stream);
    let serving = tonic::transport::Server::builder()
        .add_service(health)
        .serve_with_incoming_shutdown(incoming, stop.clone());
    tokio::select! {
        result = serving => result?,
        () = stop.then(|()| tokio::time::sleep(DRAIN_TIMEOUT)) => {
            eprintln!("cut off the calls that were still open after {DRAIN_TIMEOUT:?}");
        }
    }
    Ok(())
}
