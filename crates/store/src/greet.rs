//! Runs a client's side of the greeting on a new connection.

use std::io;

use musterpoint_proto::greeting::{Dialect, Greeting, GreetingStep, Role};
use musterpoint_transport::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use crate::token;

/// Holds the longest run of replies.
const BUFFER_LEN: usize = 128;

pub(crate) async fn greet(stream: &mut Stream, role: Role) -> io::Result<Dialect> {
    // A store sends nothing unasked, so this takes in no byte that follows the greeting.
    let (mut stream, mut greeting) =
        (BufReader::with_capacity(BUFFER_LEN, stream), Greeting::new(role));
    loop {
        let exchange = async {
            stream.write_all(&greeting.take_request()).await?;
            stream.flush().await?;
            let mut reply = vec![0; greeting.reply_len()];
            stream.read_exact(&mut reply).await?;
            Ok(reply)
        };
        let reply = exchange.await;
        match greeting.handle_input(reply)? {
            GreetingStep::Exchange => {}
            GreetingStep::Prove(theirs) => {
                greeting.prove(token::load().await.map_err(no_token)?, theirs, token::nonce()?);
            }
            GreetingStep::Done(dialect) => return Ok(dialect),
        }
    }
}

fn no_token(cause: io::Error) -> io::Error {
    let message = format!(
        "the store admits only its owner, and this side has no token ({cause}). Set \
         MUSTERPOINT_TOKEN here to what `musterpoint token` prints there, or start the store with --allow"
    );
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}
