//! Fetches a page from a server that may start later: `hyper_client URL`

use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use musterpoint::Connector;
use musterpoint::connector::HttpConnector;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).ok_or("usage: hyper_client URL")?;
    let connector = HttpConnector::new(Connector::new());
    let client: Client<_, String> = Client::builder(TokioExecutor::new()).build(connector);

    let response = client.get(url.parse()?).await?;
    println!("{}", response.status());
    println!("{}", response.collect().await?.to_bytes().escape_ascii());
    Ok(())
}
