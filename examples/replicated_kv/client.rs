//! A client that knows only the service's name.

use std::time::Duration;

use anyhow::{Result, bail};
use musterpoint::connector::{Redirect, ToEndpoint};
use musterpoint::rendezvous::Registry;
use musterpoint::{Connector, Framed, Reconnecting, calls};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::protocol::{NAME, Reply, Request};

/// A call to a replica that is frozen or cut off fails only after this long.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Enough for a failover.
const ATTEMPTS: usize = 10;

type Calls = calls::Client<Request, Reply>;

pub(crate) struct Client(Calls);

impl Client {
    pub(crate) fn new(registry: &Registry) -> Result<Self> {
        Ok(Self(connect(registry.leader(NAME)?, true)?))
    }

    /// After an error, the write may or may not have been applied.
    pub(crate) async fn set(&self, key: String, value: String) -> Result<()> {
        match self.ask(Request::Set((key, value))).await? {
            Reply::Acknowledged => Ok(()),
            other => bail!("the write is not acknowledged: {other:?}"),
        }
    }

    pub(crate) async fn get(&self, key: String) -> Result<Option<String>> {
        match self.ask(Request::Get(key)).await? {
            Reply::Value(value) => Ok(value),
            other => bail!("the read failed: {other:?}"),
        }
    }

    async fn ask(&self, request: Request) -> Result<Reply> {
        for _ in 1..ATTEMPTS {
            match self.0.call(request.clone()).await {
                Err(error) if !error.may_have_been_delivered() => {}
                result => return Ok(result?),
            }
        }
        Ok(self.0.call(request).await?)
    }
}

pub(crate) fn to_replica(address: &str) -> Result<Calls> {
    connect(address, false)
}

fn connect(endpoints: impl ToEndpoint, needs_primary: bool) -> Result<Calls> {
    let greet = move |mut stream: TcpStream, _| async move {
        match stream.read_u8().await? {
            // It is still taking over, or has just lost the lock.
            0 if needs_primary => Err(Redirect::next().into()),
            _ => Ok(Framed::new(stream).postcard()),
        }
    };
    let server = Reconnecting::new(Connector::new(), endpoints, greet)?;
    Ok(Calls::reconnecting(server).with_timeout(TIMEOUT))
}
