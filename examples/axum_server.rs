//! An axum server that finishes its requests after Ctrl-C: `axum_server [ENDPOINT]`

use axum::Router;
use axum::routing::get;
use musterpoint::Acceptor;

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let endpoint = std::env::args().nth(1).unwrap_or("localhost:8000-8099".into());
    let acceptor = Acceptor::bind(endpoint).await?;
    println!("listening on {}", acceptor.local_addr());

    let echo = |body: String| async { body };
    let app = Router::new().route("/", get(|| async { "hello from axum" }).post(echo));
    let stop = async {
        _ = tokio::signal::ctrl_c().await;
        println!("draining");
    };
    axum::serve(acceptor, app).with_graceful_shutdown(stop).await
}
