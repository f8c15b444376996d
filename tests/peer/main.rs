//! Our side of the tests that need a process of its own.

mod tvm;

use std::process::ExitCode;

use clap::Parser;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
enum Role {
    /// Sends JSON messages to a TVM tracker and prints its replies
    Tvm { endpoint: String, messages: Vec<String> },
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = match Role::parse() {
        Role::Tvm { endpoint, messages } => tvm::ask_tracker(&endpoint, &messages).await,
    };
    result
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
