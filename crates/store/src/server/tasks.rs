//! Runs the accept loop and the housekeeping, and stops both if either fails.

use std::io;
use std::sync::Arc;

use musterpoint_acceptor::{Failure, FailureKind, Server};
use musterpoint_util::catch_panic;
use tokio::sync::oneshot;

use super::shared::Shared;
use super::{admission, connection, housekeeping};

/// Serves until the sender of `stop` is dropped, or the server fails.
pub(super) fn spawn(server: Server, shared: Arc<Shared>, stop: oneshot::Receiver<()>) {
    let stopped = SetStoppedOnDrop(Arc::clone(&shared));
    tokio::spawn(async move {
        // A task of its own, so that its many wake-ups do not poll the accept loop too.
        let housekeeping = tokio::spawn(run_housekeeping(Arc::clone(&shared)));
        if let Err(error) = catch_panic(serve(server, &shared, stop)).await {
            shared.fail(&error);
        }
        housekeeping.abort();
        _ = housekeeping.await;
        drop(stopped);
    });
}

async fn run_housekeeping(shared: Arc<Shared>) {
    let Err(error) = catch_panic(async { Ok(housekeeping::run(&shared).await) }).await;
    shared.fail(&error);
}

async fn serve(
    server: Server,
    shared: &Arc<Shared>,
    stop: oneshot::Receiver<()>,
) -> io::Result<()> {
    let [for_shutdown, for_failures, for_greetings, for_connections] =
        [(); 4].map(|()| Arc::clone(shared));
    let shutdown = async move {
        tokio::select! {
            _ = stop => {}
            _ = for_shutdown.failure.wait() => {}
        }
    };
    server
        .shutdown_on(shutdown)
        .on_failure(move |failure| note(&failure, &for_failures))
        .serve_with(
            move |stream, peer| admission::greet(stream, peer, Arc::clone(&for_greetings)),
            move |admitted, peer| connection::serve(admitted, peer, Arc::clone(&for_connections)),
        )
        .await
}

fn note(failure: &Failure, shared: &Shared) {
    match (failure.kind(), failure.error().kind()) {
        // A peer that connects and leaves without a word, as a probe does, has not failed.
        (FailureKind::GreetingFailed, io::ErrorKind::UnexpectedEof) => return,
        (FailureKind::Panicked, _) => shared.handle_connection_panic(failure.error()),
        _ => {}
    }
    shared.lock().store.count_failed_connection();
}

/// Also ends the wait of a caller on another runtime, if this one shuts down.
struct SetStoppedOnDrop(Arc<Shared>);

impl Drop for SetStoppedOnDrop {
    fn drop(&mut self) {
        _ = self.0.failure.set(io::Error::other("the store's runtime has shut down"));
        _ = self.0.stopped.set(());
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use crate::{Client, ErrorKind, Server};

    #[tokio::test]
    async fn a_connections_panic_stops_the_store_only_if_it_held_the_lock() {
        let server = Server::bind("127.0.0.1:0").await.unwrap();
        let client = Client::connect(server.local_addr()).await.unwrap();
        server.shared.handle_connection_panic(&io::Error::other("outside the lock"));
        client.ping().await.unwrap();

        let turn = || {
            let _state = server.shared.lock();
            panic!("as a fault in a turn would");
        };
        catch_unwind(AssertUnwindSafe(turn)).unwrap_err();
        server.shared.handle_connection_panic(&io::Error::other("under the lock"));
        assert_eq!(server.failed().await.to_string(), "the store has stopped: under the lock");
        assert_eq!(client.closed().await.kind(), ErrorKind::Disconnected);
    }
}
