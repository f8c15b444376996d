//! Our side of the tests that need a process of its own.

mod handshake;
mod load;
mod member;
mod service;
mod store;
mod tour;
mod tvm;

use std::process::ExitCode;

use clap::Parser;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
enum Role {
    /// Connects many clients to a store at once
    Storm { endpoint: String, clients: usize },
    /// Keeps a store busy until it is killed
    Churn { endpoint: String, name: String },
    /// Runs a store that resets when idle, and whose keepalive gives a host up after 3 s
    ImpatientStore { endpoint: String },
    /// Has this many tasks wait for keys and then at a barrier, all through one client
    Crowd { endpoint: String, tasks: usize },
    /// Joins a group and does the given steps
    Member(member::Args),
    /// Uses every operation of the store's client and checks the results
    Tour { endpoint: String },
    /// Pushes an item, and prints the length of its queue
    Push { endpoint: String },
    /// Arrives at a store's barrier under the prefix `p`
    MeetPrefixed { endpoint: String, key: String, size: usize },
    /// Makes a connection request and prints the answer
    Call { endpoint: String, data: String },
    /// Prints one connection request and answers it
    Answer { verdict: handshake::Verdict, reply: String },
    /// Serves one page with axum's own loop
    Axum { endpoint: String },
    /// Restarts on SIGHUP, and answers with its process id. It acts on the words in the file `orders`
    Restarting { endpoints: Vec<String> },
    /// Sends JSON messages to a TVM tracker and prints its replies
    Tvm { endpoint: String, messages: Vec<String> },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match Role::parse() {
        Role::Call { endpoint, data } => handshake::call(&endpoint, &data).await,
        Role::Answer { verdict, reply } => handshake::answer(verdict, &reply).await,
        Role::Tour { endpoint } => tour::tour(&endpoint).await,
        Role::Push { endpoint } => tour::push(&endpoint).await,
        Role::MeetPrefixed { endpoint, key, size } => {
            tour::meet_prefixed(&endpoint, &key, size).await
        }
        Role::ImpatientStore { endpoint } => store::serve_impatiently(&endpoint).await,
        Role::Crowd { endpoint, tasks } => load::crowd(&endpoint, tasks).await,
        Role::Member(args) => member::member(args).await,
        Role::Storm { endpoint, clients } => load::storm(&endpoint, clients).await,
        Role::Churn { endpoint, name } => load::churn(&endpoint, &name).await,
        Role::Axum { endpoint } => service::axum(&endpoint).await,
        Role::Restarting { endpoints } => service::restarting(&endpoints).await,
        Role::Tvm { endpoint, messages } => tvm::ask_tracker(&endpoint, &messages).await,
    };
    result
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
