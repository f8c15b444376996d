//! A service fit for production: many calls at once over TLS, behind a proxy and on a Unix socket.
//!
//! ```sh
//! ledger serve localhost:7000,unix:ledger.sock CERT KEY JOURNAL --proxy 127.0.0.1
//! ledger record unix:ledger.sock CA < entries
//! ```
//!
//! SIGHUP restarts the server, and a renewed certificate is used at once. Neither fails a call.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;
use futures::{StreamExt, TryFutureExt, stream};
use musterpoint::acceptor::{Cidr, Closing};
use musterpoint::transport::{Stream, TlsAcceptor, TlsConnector};
use musterpoint::{
    Acceptor, AnyStream, Connector, Endpoint, Framed, Peer, Reconnecting, Server, calls,
    shutdown_signal,
};
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::Mutex;

#[derive(Parser)]
enum Command {
    /// Append each entry to JOURNAL, with who has sent it
    Serve {
        endpoints: String,
        cert: PathBuf,
        key: PathBuf,
        journal: PathBuf,
        /// Where connections come from that begin with a PROXY header
        #[arg(long, value_name = "CIDR")]
        proxy: Vec<Cidr>,
    },
    /// Record each line of stdin, 64 at a time, and print the receipts
    Record { endpoints: String, ca: PathBuf },
}

/// The process that has recorded an entry, or why it could not.
type Receipt = Result<u32, String>;

async fn record(journal: &Mutex<File>, peer: Peer, entry: String) -> Receipt {
    let (line, mut file) = (format!("{peer}\t{entry:?}\n"), journal.lock().await);
    let written = file.write_all(line.as_bytes()).await.and(file.flush().await);
    written.map(|()| std::process::id()).map_err(|error| error.to_string())
}

async fn handle(
    stream: Stream<AnyStream>,
    peer: Peer,
    closing: Closing,
    journal: Arc<Mutex<File>>,
) -> Result<()> {
    let connection = Framed::new(stream).max_frame_len(64 << 10).postcard();
    Ok(calls::serve(connection, closing, |entry| record(&journal, peer, entry)).await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    match Command::parse() {
        Command::Serve { endpoints, cert, key, journal, proxy } => {
            let journal = File::options().create(true).append(true).open(journal).await?;
            let (tls, builder) = (TlsAcceptor::from_files(cert, key)?, Acceptor::builder());
            #[cfg(unix)]
            let builder = builder.restart(musterpoint::Restart::on_hangup()?);
            let server = Server::new(builder.bind_any(endpoints).await?)
                .trust_proxies(proxy)
                .max_connections_per_address(100)
                .shutdown_on(shutdown_signal()?)
                .with_state(Arc::new(Mutex::new(journal)));
            println!("process {} serves", std::process::id());
            eprintln!("{}", server.run_with(move |stream, _, _| tls.accept(stream), handle).await?);
        }
        Command::Record { endpoints, ca } => {
            let tls = TlsConnector::from_files(ca)?;
            let greet = move |stream, server: Endpoint| {
                tls.connect(stream, &server.host()).map_ok(|stream| Framed::new(stream).postcard())
            };
            let server = Reconnecting::new_any(Connector::new(), endpoints, greet)?;
            let client = calls::Client::reconnecting(server);

            let lines =
                stream::unfold(BufReader::new(tokio::io::stdin()).lines(), async |mut lines| {
                    Some((lines.next_line().await.transpose()?, lines))
                });
            let calling = lines.map(async |entry| anyhow::Ok(client.call(entry?).await?));
            let mut receipts = std::pin::pin!(calling.buffered(64));
            while let Some(receipt) = receipts.next().await {
                let receipt: Receipt = receipt?;
                println!("recorded by process {}", receipt.map_err(anyhow::Error::msg)?);
            }
        }
    }
    Ok(())
}
