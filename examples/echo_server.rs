//! Echoes every frame that it receives: `echo_server ENDPOINT[,ENDPOINT…]`
//!
//! An endpoint may be `unix:PATH`. On SIGHUP it restarts, with no connection lost.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use musterpoint::{Acceptor, Framed, Server, shutdown_signal};

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(io::stderr).init();
    let Some(endpoint) = std::env::args().nth(1) else {
        eprintln!("usage: echo_server ENDPOINT");
        return ExitCode::from(2);
    };
    let result = serve(&endpoint).await.inspect_err(|error| eprintln!("{error}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn serve(endpoint: &str) -> io::Result<()> {
    let (stop, builder) = (shutdown_signal()?, Acceptor::builder());
    #[cfg(unix)]
    let builder = builder.restart(musterpoint::Restart::on_hangup()?);
    let acceptor = builder.bind_any(endpoint).await?;
    println!("listening on {}", acceptor.local_endpoints()[0]);

    let shutdown = Server::new(acceptor)
        .shutdown_on(stop)
        .drain_timeout(Duration::from_secs(2))
        .run(|stream, _peer, closing| async move {
            let mut client = Framed::new(stream);
            while let Some(received) = closing.interrupt(client.recv_bytes()).await {
                let Some(message) = received? else { break };
                client.send_bytes(message).await?;
            }
            io::Result::Ok(())
        })
        .await?;
    eprintln!("{shutdown}");
    Ok(())
}
