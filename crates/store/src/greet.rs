//! Runs a client's side of the greeting on a new connection.

use std::io;

use musterpoint_proto::greeting::{Dialect, Greeting, Role};
use musterpoint_transport::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub(crate) async fn greet(stream: &mut Stream, role: Role) -> io::Result<Dialect> {
    let mut greeting = Greeting::new(role);
    loop {
        let exchange = async {
            stream.write_all(&greeting.request()).await?;
            stream.flush().await?;
            let mut reply = vec![0; greeting.reply_len()];
            stream.read_exact(&mut reply).await?;
            Ok(reply)
        };
        let reply = exchange.await;
        if let Some(dialect) = greeting.handle_input(reply)? {
            return Ok(dialect);
        }
    }
}
