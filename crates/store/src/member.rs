//! A group member's connection, for `musterpoint-rendezvous`. It is not API, and may change in any
//! release.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use musterpoint_socket::{Endpoint, ToEndpoint};

use crate::client::link::{Link, Role};
use crate::error::Cause;
pub use crate::wire::gathered::Gathered;
pub use crate::wire::group::*;
use crate::wire::reply::{Shape, Values, invalid};
use crate::wire::{op, put_field};
use crate::{ClientBuilder, Error};

/// Asked of the kernel, which may give less. Most results then arrive in one piece.
const RECV_BUFFER: usize = 1 << 20;

#[derive(Debug)]
pub enum News {
    Seated(Seat),
    Result(Gathered),
    Attendance(Attendance),
    Failed(Failure),
    Left,
}

#[derive(Debug)]
pub struct MemberLink {
    link: Link,
    store: Endpoint,
    addrs: (SocketAddr, SocketAddr),
    size: usize,
    /// Set between a piece's announcement and its bytes, to whether it is the last.
    announced: Option<bool>,
    result: Vec<u8>,
    /// A failure that came while a result was being fetched. That result is still good.
    postponed: Option<Failure>,
}

impl MemberLink {
    pub async fn open(
        mut builder: ClientBuilder,
        endpoint: impl ToEndpoint,
        size: usize,
        silence: Duration,
    ) -> Result<Self, Error> {
        let options = watchful(silence).recv_buffer_size(RECV_BUFFER);
        builder.connector = builder.connector.socket_options(options);
        let (link, store) = builder.open_ours(endpoint, Role::Client).await?;
        let addrs =
            link.stream.local_addr().and_then(|local| Ok((local, link.stream.peer_addr()?)));
        let addrs = addrs.map_err(|error| Cause::lost(&store, error))?;
        Ok(Self { link, store, addrs, size, announced: None, result: Vec::new(), postponed: None })
    }

    /// This end of the connection, and the store's.
    pub fn addrs(&self) -> (SocketAddr, SocketAddr) {
        self.addrs
    }

    /// A quarter of the buffer, since Linux reports double and spends some on bookkeeping.
    pub fn window(&self) -> usize {
        socket2::SockRef::from(&self.link.stream).recv_buffer_size().unwrap_or(0) / 4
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
            if let Some(failure) = self.postponed.take_if(|_| self.result.is_empty()) {
                return Ok(News::Failed(failure));
            }
            let field = self.link.reply(Shape::values(Values::Exactly(1))).await?;
            let field = field.map_err(io::Error::other)?.slice(8..);
            if let Some(is_last) = self.announced.take() {
                match self.take_piece(field, is_last)? {
                    Some(gathered) => return Ok(News::Result(gathered)),
                    None => continue,
                }
            }
            match postcard::from_bytes(&field).map_err(|_| invalid("a malformed group message"))? {
                Event::Piece { is_last } => self.announced = Some(is_last),
                Event::Failed(failure) => self.postponed = Some(failure),
                Event::Seated(seat) if seat.rank < self.size => return Ok(News::Seated(seat)),
                Event::Seated(_) => return Err(invalid("a rank outside the group")),
                Event::Attendance(attendance) => return Ok(News::Attendance(attendance)),
                Event::Left => return Ok(News::Left),
            }
        }
    }

    fn take_piece(&mut self, mut piece: Bytes, is_last: bool) -> io::Result<Option<Gathered>> {
        /// The data, and the most that its table of lengths can take.
        const MAX_LEN: usize = MAX_RESULT_LEN + 16 * MAX_GROUP_SIZE;

        if piece.is_empty() || self.result.len() + piece.len() > MAX_LEN {
            return Err(invalid("a result of an impossible size"));
        }
        if !is_last {
            self.result.extend_from_slice(&piece);
            return self.send(&Call::More).map(|()| None).map_err(io::Error::other);
        }
        if !self.result.is_empty() {
            self.result.extend_from_slice(&piece);
            piece = std::mem::take(&mut self.result).into();
        }
        Gathered::decode(&piece, self.size).map(Some).ok_or_else(|| invalid("a malformed result"))
    }
}
