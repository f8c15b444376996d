//! Echoes every frame that it receives: `echo_server ENDPOINT`

use std::io;
use std::process::ExitCode;

use musterpoint::{Acceptor, Framed, Server};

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
    let acceptor = Acceptor::bind(endpoint).await?;
    println!("listening on {}", acceptor.local_addr());

    Server::new(acceptor)
        .serve(|stream, _peer| async move {
            let mut client = Framed::new(stream);
            while let Some(message) = client.recv_bytes().await? {
                client.send_bytes(message).await?;
            }
            Ok(())
        })
        .await
}
