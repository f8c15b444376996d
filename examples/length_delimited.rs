//! Our frames on one end of a connection, and tokio-util's `LengthDelimitedCodec` on the other.

use std::io::{self, ErrorKind::UnexpectedEof};

use futures::{SinkExt, TryStreamExt};
use musterpoint::framing::{Bytes, Prefix};
use musterpoint::{Acceptor, Framed, connect};
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

#[tokio::main]
async fn main() -> io::Result<()> {
    let acceptor = Acceptor::bind("localhost:0").await?;
    let mut ours = Framed::new(connect(acceptor.local_addr()).await?).prefix(Prefix::U32Be);
    let mut theirs = LengthDelimitedCodec::new().framed(acceptor.accept().await?.0);

    ours.send_bytes("ping").await?;
    println!("tokio-util read {:?}", theirs.try_next().await?.ok_or(UnexpectedEof)?);

    theirs.send(Bytes::from("pong")).await?;
    println!("musterpoint read {:?}", ours.recv_bytes().await?.ok_or(UnexpectedEof)?);
    Ok(())
}
