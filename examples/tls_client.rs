//! Calls `tls_server`, and checks that its certificate has the name by which it was reached.

use std::fs::read;
use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use musterpoint::transport::TlsConnector;
use musterpoint::{Connector, EndpointList, Framed};

#[derive(Parser)]
struct Args {
    servers: EndpointList,
    /// A PEM file with the client's certificate and key
    identity: PathBuf,
    /// A PEM file with the CA of the servers
    ca: PathBuf,
    name: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Args { servers, identity, ca, name } = Args::parse();
    let [identity, ca] = [identity, ca].map(|path| read(&path).context(format!("{path:?}")));
    let (identity, ca) = (identity?, ca?);
    let tls = TlsConnector::mutual_from_pem(&identity, &identity, ca)?;

    let stream = Connector::new()
        .connect_with_endpoint(servers, |stream, server| tls.connect(stream, &server.host()))
        .await?;
    let mut server = Framed::new(stream).json();
    let reply: String = server.request(&name).await?;
    println!("{}", reply.escape_debug());
    // Without this, the server could not tell the end from a cut.
    Ok(server.shutdown().await?)
}
