use std::error::Error;
use std::{fmt, io};

use musterpoint_socket::SocketStream;
use tokio::net::TcpStream;

use crate::{Closing, Server, ShutdownReport};

/// A [`Server`] whose greeting and handler share a state. See [`Server::with_state`].
#[must_use = "a server does nothing until it is run"]
pub struct StatefulServer<State, S: SocketStream = TcpStream> {
    pub(super) server: Server<S>,
    pub(super) state: State,
}

impl<State: Clone + Send + Sync + 'static, S: SocketStream> StatefulServer<State, S> {
    /// Like [`Server::run`].
    ///
    /// # Errors
    ///
    /// As for [`Server::serve`].
    ///
    /// # Cancel safety
    ///
    /// As for [`Server::serve`].
    pub async fn run<Handling, E>(
        self,
        handler: impl Fn(S, S::Peer, Closing, State) -> Handling + Send + Sync + 'static,
    ) -> io::Result<ShutdownReport<S::Peer>>
    where
        Handling: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let Self { server, state } = self;
        server.run(move |stream, peer, closing| handler(stream, peer, closing, state.clone())).await
    }

    /// Like [`Server::run_with`].
    ///
    /// # Errors
    ///
    /// As for [`Server::serve`].
    ///
    /// # Cancel safety
    ///
    /// As for [`Server::serve`].
    pub async fn run_with<Greeting, Greeted, GreetingError, Handling, E>(
        self,
        greeting: impl Fn(S, S::Peer, State) -> Greeting + Send + Sync + 'static,
        handler: impl Fn(Greeted, S::Peer, Closing, State) -> Handling + Send + Sync + 'static,
    ) -> io::Result<ShutdownReport<S::Peer>>
    where
        Greeting: Future<Output = Result<Greeted, GreetingError>> + Send + 'static,
        Greeted: Send + 'static,
        GreetingError: Into<Box<dyn Error + Send + Sync>> + 'static,
        Handling: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let (for_greetings, state) = (self.state.clone(), self.state);
        let greeting = move |stream, peer| greeting(stream, peer, for_greetings.clone());
        let handler = move |greeted, peer, closing| handler(greeted, peer, closing, state.clone());
        self.server.run_with(greeting, handler).await
    }
}

impl<State, S: SocketStream> fmt::Debug for StatefulServer<State, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StatefulServer").field("server", &self.server).finish_non_exhaustive()
    }
}
