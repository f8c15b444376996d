//! Greets clients that have a certificate from the CA, in JSON over TLS.

use std::fs::read;
use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use musterpoint::transport::{Stream, TlsAcceptor};
use musterpoint::{Acceptor, Endpoint, Framed, Server, shutdown_signal};

#[derive(Parser)]
struct Args {
    listen: Endpoint,
    /// A PEM file with the server's certificate and key
    identity: PathBuf,
    /// A PEM file with the CA of the clients
    ca: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Args { listen, identity, ca } = Args::parse();
    let [identity, ca] = [identity, ca].map(|path| read(&path).context(format!("{path:?}")));
    let (identity, ca) = (identity?, ca?);
    let tls = TlsAcceptor::mutual_from_pem(&identity, &identity, ca)?;

    let (stop, acceptor) = (shutdown_signal()?, Acceptor::bind(listen).await?);
    println!("listening on {}", acceptor.local_addr());
    let shutdown = Server::new(acceptor)
        .shutdown_on(stop)
        .run_with(
            move |stream, _peer| tls.accept(stream),
            |stream, _peer, closing| async move {
                closing.interrupt(welcome(stream)).await.unwrap_or(Ok(()))
            },
        )
        .await?;
    eprintln!("{shutdown}");
    Ok(())
}

async fn welcome(stream: Stream) -> anyhow::Result<()> {
    let certificates = stream.peer_certificates().len();
    let mut client = Framed::new(stream).max_frame_len(4096).json::<String, String>();
    while let Some(name) = client.recv_message().await? {
        client.send_message(&format!("hello, {name}; certificates shown: {certificates}")).await?;
    }
    Ok(client.shutdown().await?)
}
