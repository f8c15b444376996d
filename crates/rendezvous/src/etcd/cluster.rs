//! Gets each request to some member of etcd that can answer it.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use etcdrs::{Client, OperationError};
use futures::future::{BoxFuture, OptionFuture, Shared};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use musterpoint_util::{Causes, Printable, deadline_in, expiry, lock};
use tokio::time::{Instant, sleep};
use tonic::Code;

use super::Etcd;

/// A member that is down or cut off says nothing, so the next is asked too after this long.
const HEDGE_DELAY: Duration = Duration::from_millis(300);
/// Several times the record of the largest job.
const MAX_RESPONSE_LEN: usize = 4 << 20;
/// A login with no answer by then is begun again, since its connection may be dead.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_MESSAGE_LEN: usize = 512;

/// Gives the token, unless the cluster has no users.
type Login = Shared<BoxFuture<'static, Result<Option<String>, Failure>>>;

pub(crate) struct Cluster {
    pub(crate) etcd: Etcd,
    /// By member. One that has failed is dropped, so that it connects again.
    clients: Vec<Mutex<Option<Client>>>,
    /// By member. A login may cost etcd a second of a core, so it outlasts the request that has begun it.
    logins: Vec<Mutex<Option<(Instant, Login)>>>,
    /// The member that has answered last.
    preferred: AtomicUsize,
    has_answered: AtomicBool,
}

/// Why there is no answer.
#[derive(Debug, Clone)]
pub(crate) struct Failure {
    pub(crate) text: String,
    /// Whether etcd has turned down this client's credentials.
    pub(crate) is_denied: bool,
    /// Whether it knows them, and their role does not allow the request.
    pub(crate) is_forbidden: bool,
    /// Whether a connection was made and then lost, which is all that etcd says to the wrong TLS.
    is_hang_up: bool,
}

impl Failure {
    pub(crate) fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_denied: false, is_forbidden: false, is_hang_up: false }
    }
}

impl<E: OperationError + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        // The outer ones only repeat that it is a transport error.
        let innermost = Causes(&error).iter().last().filter(|cause| !cause.is::<tonic::Status>());
        let is_hang_up =
            innermost.is_some() && !Causes(&error).iter().any(|c| c.is::<tonic::ConnectError>());
        let status = error.grpc_status();
        let mut text = match (innermost, status) {
            (None, Some(status)) => status.message().into(),
            (cause, _) => cause.unwrap_or(&error).to_string(),
        };
        text.truncate(text.floor_char_boundary(MAX_MESSAGE_LEN));
        // etcd gives the last of these for a wrong password, and for none.
        let denials = [Code::PermissionDenied, Code::Unauthenticated, Code::InvalidArgument];
        let is_denied = status.is_some_and(|status| denials.contains(&status.code()));
        let is_forbidden = status.is_some_and(|status| status.code() == Code::PermissionDenied);
        Self { text: Printable(text.as_bytes()).to_string(), is_denied, is_forbidden, is_hang_up }
    }
}

impl Cluster {
    pub(crate) fn new(etcd: Etcd) -> Self {
        let clients = etcd.endpoints.iter().map(|_| Mutex::default()).collect();
        let logins = etcd.endpoints.iter().map(|_| Mutex::default()).collect();
        Self {
            etcd,
            clients,
            logins,
            preferred: AtomicUsize::new(0),
            has_answered: AtomicBool::new(false),
        }
    }

    /// Runs `request`, perhaps on several members at once, and gives the first answer.
    pub(crate) async fn ask<T, F>(
        &self,
        timeout: Duration,
        request: impl Fn(Client) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (size, first) = (self.clients.len(), self.preferred.load(Ordering::Relaxed));
        let mut unasked = (0..size).map(|offset| (first + offset) % size);
        let (mut attempts, mut failures) = (FuturesUnordered::new(), vec![None; size]);
        let mut deadline = pin!(expiry(deadline_in(timeout)));
        loop {
            attempts.extend(unasked.next().map(|member| self.ask_member(member, &request)));
            tokio::select! {
                biased;
                answer = attempts.next() => match answer {
                    Some((member, Ok(answer))) => {
                        self.preferred.store(member, Ordering::Relaxed);
                        self.has_answered.store(true, Ordering::Relaxed);
                        return Ok(answer);
                    }
                    Some((member, Err(failure))) => {
                        lock(&self.clients[member]).take();
                        lock(&self.logins[member]).take_if(|_| failure.is_denied);
                        failures[member] = Some(failure);
                    }
                    None => break,
                },
                () = &mut deadline => break,
                () = sleep(HEDGE_DELAY) => {}
            }
        }
        self.clients.iter().for_each(|client| drop(lock(client).take()));
        Err(self.sum_up(&failures))
    }

    async fn ask_member<T, F>(
        &self,
        member: usize,
        request: &impl Fn(Client) -> F,
    ) -> (usize, Result<T, Failure>)
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let asking = async { request(self.client(member).await?).await };
        // etcdrs panics at an answer that lacks a field which etcd always sends.
        let answer = AssertUnwindSafe(asking).catch_unwind().await;
        (member, answer.unwrap_or_else(|_| Err(Failure::new("its answer is malformed"))))
    }

    async fn client(&self, member: usize) -> Result<Client, Failure> {
        if let Some(client) = lock(&self.clients[member]).clone() {
            return Ok(client);
        }
        let client = match OptionFuture::from(self.login(member)?).await.transpose() {
            Ok(Some(Some(token))) => self.connect(member, |builder| builder.auth_token(&token))?,
            Ok(_) => self.connect(member, Ok)?,
            Err(failure) => {
                lock(&self.logins[member]).take();
                return Err(failure);
            }
        };
        Ok(lock(&self.clients[member]).insert(client).clone())
    }

    /// Left to itself, etcdrs first tries without. etcd then takes a certificate's name for the user,
    /// and the cause of a failed login is lost.
    fn login(&self, member: usize) -> Result<Option<Login>, Failure> {
        let Some((user, password)) = &self.etcd.credentials else { return Ok(None) };
        let mut slot = lock(&self.logins[member]);
        slot.take_if(|(began, login)| login.peek().is_none() && began.elapsed() > LOGIN_TIMEOUT);
        if slot.is_none() {
            let client = self.connect(member, |builder| Ok(builder.credentials(user, password)))?;
            let login = async move {
                match client.authenticate().await {
                    Ok(answer) => Ok(Some(answer.token().to_owned())),
                    Err(error)
                        if error
                            .grpc_status()
                            .is_some_and(|s| s.code() == Code::FailedPrecondition) =>
                    {
                        Ok(None)
                    }
                    Err(error) => Err(error.into()),
                }
            };
            *slot = Some((Instant::now(), login.boxed().shared()));
        }
        Ok(slot.as_ref().map(|(_, login)| login.clone()))
    }

    /// The connection is made with the first request.
    fn connect(
        &self,
        member: usize,
        configure: impl FnOnce(
            etcdrs::client::ClientBuilder,
        ) -> Result<etcdrs::client::ClientBuilder, etcdrs::BuildError>,
    ) -> Result<Client, Failure> {
        let unusable =
            |error: &(dyn std::error::Error + 'static)| Failure::new(Causes(error).to_string());
        let scheme = if self.etcd.tls.is_some() { "https" } else { "http" };
        let uri = format!("{scheme}://{}", self.etcd.endpoints[member]);
        let mut endpoint =
            tonic::transport::Endpoint::from_shared(uri).map_err(|e| unusable(&e))?;
        if let Some(tls) = self.etcd.tls.clone() {
            let tls = tls.domain_name(self.etcd.endpoints[member].host());
            endpoint = endpoint.tls_config(tls).map_err(|e| unusable(&e))?;
        }
        let builder = Client::builder()
            .add_endpoint(endpoint)
            .retry_never()
            .max_response_size(MAX_RESPONSE_LEN);
        configure(builder).and_then(|builder| builder.build()).map_err(|e| unusable(&e))
    }

    fn sum_up(&self, failures: &[Option<Failure>]) -> Failure {
        let describe = |(endpoint, failure): (_, &Option<Failure>)| {
            let silent = "no answer, so it is out of reach or has no quorum";
            format!("{endpoint}: {}", failure.as_ref().map_or(silent, |failure| &failure.text))
        };
        let members: Vec<_> = self.etcd.endpoints.iter().zip(failures).map(describe).collect();
        let is_denied = failures.iter().flatten().any(|failure| failure.is_denied);
        let verdict = if is_denied { "turns this client down" } else { "is not available" };
        let hint = match (failures.iter().flatten().any(|f| f.is_hang_up), &self.etcd.tls) {
            _ if self.has_answered.load(Ordering::Relaxed) => "",
            (false, _) => "",
            (true, None) => "; if it uses TLS, give its CA",
            (true, Some(_)) => "; it may want a client certificate that it trusts",
        };
        Failure {
            is_denied,
            is_forbidden: failures.iter().flatten().any(|failure| failure.is_forbidden),
            ..Failure::new(format!("etcd {verdict}: {}{hint}", members.join("; ")))
        }
    }
}
