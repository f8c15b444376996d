//! Services that the examples do not show.

use std::time::Duration;

use musterpoint::{Acceptor, Server};
use tokio::io::AsyncWriteExt;

use crate::Result;

pub(crate) async fn axum(endpoint: &str) -> Result {
    let acceptor = Acceptor::bind(endpoint).await?;
    println!("listening on {}", acceptor.local_addr());
    let app = axum::Router::new().route("/", axum::routing::get(async || "hello from axum"));
    Ok(axum::serve(acceptor, app).await?)
}

/// It has one server for systemd's sockets, if there are any, and one for each endpoint.
pub(crate) async fn restarting(endpoints: &[String]) -> Result {
    let (builder, orders) =
        (Acceptor::builder(), std::fs::read_to_string("orders").unwrap_or_default());
    #[cfg(unix)]
    let builder = builder.file_mode(if orders == "private" { 0o600 } else { 0o666 });
    #[cfg(unix)]
    let builder = builder.restart(
        musterpoint::Restart::on_hangup()?
            .ready_timeout(Duration::from_secs(2))
            .on_failure(|error| println!("failed: {error}")),
    );
    let mut acceptors = Vec::new();
    #[cfg(unix)]
    acceptors.extend(builder.adopt_from_systemd()?);
    for endpoint in endpoints {
        acceptors.push(builder.bind_any(endpoint).await?);
    }
    match orders.as_str() {
        "fail" => return Err("as ordered".into()),
        "hang" => std::future::pending().await,
        _ => {}
    }
    let (pid, bound) = (std::process::id(), acceptors.iter().flat_map(Acceptor::local_endpoints));
    println!("{pid} listens on {}", Vec::from_iter(bound.map(ToString::to_string)).join(" "));
    let servers = acceptors.into_iter().enumerate().map(|(index, acceptor)| {
        Server::new(acceptor)
            .shutdown_on(musterpoint::shutdown_signal().expect("it can be caught"))
            .serve(move |mut stream, _| async move {
                stream.write_all(format!("{pid} {index}").as_bytes()).await?;
                tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
            })
    });
    Ok(futures::future::try_join_all(servers).await.map(drop)?)
}
