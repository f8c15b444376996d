//! A key-value service whose replicas start in any order, elect a primary, and fail over.
//!
//! This is an example of the runtime, and no database: it keeps nothing on disk. A write is
//! acknowledged once most replicas have it. It can be lost if a replica fails before one that has
//! restarted has caught up. Run no more replicas than `--replicas` says.

mod client;
mod node;
mod primary;
mod protocol;
mod replica;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use musterpoint::rendezvous::Registry;
use musterpoint::{Acceptor, Endpoint, Server, shutdown_signal};

use crate::client::Client;

#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    command: Command,
    /// HOST:PORT of `musterpoint serve`, or etcd://…
    #[arg(long, global = true, env = "MUSTERPOINT_STORE", default_value = "localhost:29500")]
    store: String,
}

#[derive(Subcommand)]
enum Command {
    /// Run a replica, at an address that the others can reach
    Replica {
        listen: Endpoint,
        /// How many there are in all
        #[arg(long, default_value_t = 3)]
        replicas: usize,
        /// How many seconds one may be frozen or cut off before it counts as gone
        #[arg(long, default_value_t = 3)]
        silence: u64,
    },
    /// Write a key
    Set { key: String, value: String },
    /// Read keys
    Get { keys: Vec<String> },
    /// Write numbered keys without end, and print each that is acknowledged
    Fill,
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Args { command, store } = Args::parse();
    let client = || Client::new(&Registry::open(&store)?);
    match command {
        Command::Replica { listen, replicas, silence } => {
            let registry = Registry::builder().silence_timeout(Duration::from_secs(silence));
            let (stop, acceptor) = (shutdown_signal()?, Acceptor::bind(listen).await?);
            let address = acceptor.local_addr();
            println!("listening on {address}");
            let server =
                Server::new(acceptor).shutdown_on(stop).drain_timeout(Duration::from_secs(1));
            node::run(server, &registry.open(&store)?, address, replicas).await?;
        }
        Command::Set { key, value } => client()?.set(key, value).await?,
        Command::Get { keys } => {
            let client = client()?;
            for key in keys {
                println!("{}", client.get(key).await?.context("there is no such key")?);
            }
        }
        Command::Fill => {
            let client = client()?;
            for key in (0_u64..).map(|number| number.to_string()) {
                match client.set(key.clone(), format!("the value of {key}")).await {
                    Ok(()) => println!("{key}"),
                    Err(error) => tracing::warn!("{key}: {error}"),
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
    }
    Ok(())
}
