//! A group member's connection, for `musterpoint-rendezvous`. It is not API, and may change in any
//! release.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use musterpoint_socket::{Endpoint, SocketOptions, ToEndpoint};

use crate::client::link::{Link, Role};
use crate::error::Cause;
pub use crate::wire::gathered::Gathered;
pub use crate::wire::group::*;
pub use crate::wire::news::News;
use crate::wire::news::{Decoder, Step};
use crate::wire::reply::{Shape, Values};
use crate::wire::{op, put_field};
use crate::{ClientBuilder, Error, liveness};

/// Asked of the kernel, which may give less. Most results then arrive in one piece.
const RECV_BUFFER: usize = 1 << 20;

#[derive(Debug)]
pub struct MemberLink {
    link: Link,
    store: Endpoint,
    addrs: (SocketAddr, SocketAddr),
    decoder: Decoder,
}

impl MemberLink {
    pub async fn open(
        mut builder: ClientBuilder,
        endpoint: impl ToEndpoint,
        size: usize,
        silence: Duration,
    ) -> Result<Self, Error> {
        let options = SocketOptions::new().recv_buffer_size(RECV_BUFFER);
        builder.connector = builder.connector.socket_options(options);
        let (link, store) = builder.open_ours(endpoint, Role::Client).await?;
        let socket = link.stream.tcp();
        let addrs = liveness::watch(socket, silence)
            .and_then(|()| Ok((socket.local_addr()?, socket.peer_addr()?)))
            .map_err(|error| Cause::lost(&store, error))?;
        Ok(Self { link, store, addrs, decoder: Decoder::new(size) })
    }

    /// This end of the connection, and the store's.
    pub fn addrs(&self) -> (SocketAddr, SocketAddr) {
        self.addrs
    }

    /// A quarter of the buffer, since Linux reports double and spends some on bookkeeping.
    pub fn window(&self) -> usize {
        socket2::SockRef::from(self.link.stream.tcp()).recv_buffer_size().unwrap_or(0) / 4
    }

    /// Queues a call, which goes out while [`Self::next`] or [`Self::flush`] is awaited.
    pub fn send(&mut self, call: &Call) -> Result<(), Error> {
        let mut request = vec![op::GROUP];
        put_field(&mut request, &[&encode(call)]);
        let limits = self.link.extensions.unwrap_or(crate::wire::Limits::PYTORCH);
        limits.check(&request).map_err(Cause::TooLarge)?;
        self.link.queue(&request);
        Ok(())
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        std::future::poll_fn(|cx| self.link.poll_flush(cx)).await
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Result<News, Error> {
        Ok(self.receive().await.map_err(|error| Cause::lost(&self.store, error))?)
    }

    async fn receive(&mut self) -> io::Result<News> {
        loop {
            if let Some(failure) = self.decoder.take_failure() {
                return Ok(News::Failed(failure));
            }
            let field = self.link.reply(Shape::values(Values::Exactly(1))).await?;
            match self.decoder.decode(field.map_err(io::Error::other)?.slice(8..))? {
                Step::News(news) => return Ok(news),
                Step::AskForMore => self.send(&Call::More).map_err(io::Error::other)?,
                Step::ReadOn => {}
            }
        }
    }
}
