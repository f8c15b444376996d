use std::io;

use musterpoint::{Connector, Framed};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MAGIC: u32 = 0x2F271;

pub(crate) async fn ask_tracker(endpoint: &str, messages: &[String]) -> crate::Result {
    let connector = Connector::new();
    let connecting = connector.connect_with(endpoint, |mut stream| async move {
        stream.write_u32_le(MAGIC).await?;
        match stream.read_u32_le().await? {
            MAGIC => Ok(Framed::new(stream)),
            _ => Err(io::Error::other("not a TVM tracker")),
        }
    });
    let mut tracker = connecting.await?;
    for message in messages {
        tracker.send_bytes(message).await?;
        let reply = tracker.recv_bytes().await?.ok_or("the tracker hung up")?;
        println!("{}", serde_json::from_slice::<serde_json::Value>(&reply)?);
    }
    Ok(())
}
