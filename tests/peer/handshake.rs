use musterpoint::handshake::{self, Listener};

#[derive(Clone, clap::ValueEnum)]
pub(crate) enum Verdict {
    Accept,
    Reject,
}

pub(crate) async fn call(endpoint: &str, data: &str) -> crate::Result {
    match handshake::connect(endpoint, data).await {
        Ok((_, reply)) => println!("accepted {}", reply.escape_ascii()),
        Err(error) => match error.rejection() {
            Some(reason) => println!("rejected {}", reason.escape_ascii()),
            None => return Err(error.into()),
        },
    }
    Ok(())
}

pub(crate) async fn answer(verdict: Verdict, reply: &str) -> crate::Result {
    let mut listener = Listener::bind("127.0.0.1:0").await?;
    println!("listening on {}", listener.local_addr());
    let request = listener.next_request().await?;
    println!("request {}", request.data().escape_ascii());
    match verdict {
        Verdict::Accept => _ = request.accept(reply).await?.peek(&mut [0]).await,
        Verdict::Reject => request.reject(reply).await?,
    }
    listener.close().await;
    Ok(())
}
