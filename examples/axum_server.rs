//! An axum server that finishes its requests after Ctrl-C or SIGTERM: `axum_server [ENDPOINT]`

use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use musterpoint::acceptor::serve_axum;
use musterpoint::{Acceptor, Peer, Server, shutdown_signal};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let stop = shutdown_signal()?;
    let endpoint = std::env::args().nth(1).unwrap_or("localhost:8000-8099".into());
    let acceptor = Acceptor::bind_any(endpoint).await?;
    println!("listening on {}", acceptor.local_endpoints()[0]);

    let app = Router::new()
        .route("/", get(async || "hello from axum").post(async |body: String| body))
        .route("/peer", get(async |ConnectInfo(peer): ConnectInfo<Peer>| peer.to_string()));
    let shutdown = Server::new(acceptor)
        .shutdown_on(async {
            stop.await;
            println!("draining");
        })
        .drain_timeout(Duration::from_secs(2))
        .with_state(app)
        .run(serve_axum)
        .await?;
    eprintln!("{shutdown}");
    Ok(())
}
