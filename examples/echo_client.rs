//! Sends messages to an echo server, which may start later, and prints the echoes.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use musterpoint::{Connector, Framed};

#[derive(Parser)]
struct Args {
    endpoint: String,
    /// How long to wait for the server, and then for each echo
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    timeout: Duration,
    #[arg(value_name = "MESSAGE", required = true)]
    messages: Vec<String>,
}

fn seconds(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = echo(Args::parse()).await.inspect_err(|error| eprintln!("{error}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn echo(Args { endpoint, timeout, messages }: Args) -> io::Result<()> {
    let mut server = Framed::new(Connector::new().timeout(timeout).connect_any(&endpoint).await?);
    for message in messages {
        let exchange = async {
            server.send_bytes(message).await?;
            server.recv_bytes().await
        };
        match tokio::time::timeout(timeout, exchange).await {
            Ok(Ok(Some(echo))) => println!("{}", String::from_utf8_lossy(&echo)),
            Ok(Ok(None)) => return Err(io::Error::other(format!("{endpoint} hung up"))),
            Ok(Err(error)) => return Err(error.into()),
            Err(_) => return Err(io::Error::other(format!("no echo from {endpoint} in time"))),
        }
    }
    Ok(())
}
