//! Reads a PROXY header, and not a byte more, since the stream goes on to the caller as it is.

use std::io;
use std::net::SocketAddr;

use musterpoint_util::Printable;
use proxy_header::{Error, ParseConfig, ProxyHeader};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

/// Enough for any header of version 1, and for one of version 2 with the usual extensions.
const PEEK_LEN: usize = 256;
const CONFIG: ParseConfig = ParseConfig { include_tlvs: false, allow_v1: true, allow_v2: true };

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// `None` for the proxy's own connection, as in a health check.
    pub(super) client: Option<SocketAddr>,
    /// The format limits it to about 64 KiB.
    pub(super) len: usize,
}

pub(super) async fn read_header(stream: &mut TcpStream) -> io::Result<Header> {
    let mut header = Vec::new();
    loop {
        let start = header.len();
        header.resize(start + PEEK_LEN, 0);
        match stream.peek(&mut header[start..]).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            peeked => header.truncate(start + peeked),
        }
        let parsed = parse(&header)?;
        let end = parsed.as_ref().map_or(header.len(), |parsed| parsed.len.max(start));
        stream.read_exact(&mut header[start..end]).await?;
        if let Some(parsed) = parsed {
            return Ok(parsed);
        }
    }
}

/// Gives `None` if all of `input` may be the start of one.
pub(super) fn parse(input: &[u8]) -> io::Result<Option<Header>> {
    match ProxyHeader::parse(input, CONFIG) {
        Ok((header, len)) => {
            Ok(Some(Header { client: header.proxied_address().map(|ends| ends.source), len }))
        }
        Err(Error::BufferTooShort) => Ok(None),
        Err(_) => {
            let shown = Printable(&input[..input.len().min(32)]);
            let message = format!(
                "it is trusted as a proxy, so it must be set to send a header, as by HAProxy's \
                 send-proxy, but it began with no PROXY header: \"{shown}\""
            );
            Err(io::Error::new(io::ErrorKind::InvalidData, message))
        }
    }
}
