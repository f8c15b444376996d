//! The `--metrics` port: Prometheus metrics, a health check and the live page.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, HeaderValue, X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use musterpoint::acceptor::Cidr;
use musterpoint::store::internal::{Origin, Origins, is_loopback_only};
use musterpoint::store::status::{JobState, Status};
use musterpoint::{Acceptor, Endpoint, Security, store};
use musterpoint_launcher::text::printable;
use musterpoint_launcher::{LauncherEnd, Source, report};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;

use crate::{metrics, page};

/// Scrapers are few and quick. These keep anyone else from using up the store's descriptors.
const MAX_CONNECTIONS: usize = 64;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// However many people watch, the store is described no more often than this.
const STATUS_LIFETIME: Duration = Duration::from_millis(250);
/// A page that is open asks again within this time.
#[cfg(unix)]
const VIEWER_INTERVAL: Duration = Duration::from_millis(2500);
/// For a response that is ready to be written.
#[cfg(unix)]
const WRITING_TIME: Duration = Duration::from_millis(100);
const POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:";

#[derive(clap::Args)]
pub(crate) struct HttpOptions {
    /// Serve /metrics for Prometheus, /healthz and a live page here
    #[arg(long, value_name = "ENDPOINT")]
    pub(crate) metrics: Option<Endpoint>,
    /// Show that page to other users, beyond loopback or with TLS too, although it has no TLS and no login
    #[arg(long, requires = "metrics")]
    page: bool,
    /// When the page was last made for someone.
    #[arg(skip)]
    viewed: watch::Sender<Option<Instant>>,
}

struct Site {
    source: watch::Receiver<Source>,
    /// For a coordinator on another node.
    client: store::ClientBuilder,
    /// The last status that could be had, and when that was.
    status: Mutex<Option<(Instant, Arc<Status>)>>,
    viewed: watch::Sender<Option<Instant>>,
}

/// Who is shown the page, which has names, keys and exceptions.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Audience {
    Nobody,
    /// Through loopback, and not by a name that a web site controls.
    ThisHost,
    Everyone,
}

impl HttpOptions {
    /// Once it is polled, waits until a page that is open has had one more update.
    #[cfg(unix)]
    pub(crate) fn last_update(&self) -> impl Future<Output = ()> + use<> {
        let mut viewed = self.viewed.subscribe();
        async move {
            if viewed.borrow_and_update().is_some_and(|at| at.elapsed() < VIEWER_INTERVAL) {
                _ = tokio::time::timeout(VIEWER_INTERVAL, viewed.changed()).await;
                tokio::time::sleep(WRITING_TIME).await;
            }
        }
    }

    /// Serves what there is to show of the store that `source` has at the time.
    pub(crate) fn serve(
        &self,
        acceptor: Acceptor,
        (security, allowed): (&Security, &[Cidr]),
        source: watch::Receiver<Source>,
    ) -> impl Future<Output = io::Result<()>> + use<> {
        let audience = match (self.page, is_loopback_only(&acceptor) && !security.is_tls()) {
            (true, _) => Audience::Everyone,
            (false, true) => Audience::ThisHost,
            (false, false) => Audience::Nobody,
        };
        let client = store::Client::builder().security(security.clone()).timeout(STATUS_TIMEOUT);
        let site = Arc::new(Site {
            source,
            client,
            status: Mutex::default(),
            viewed: self.viewed.clone(),
        });
        let mut server = musterpoint::Server::new(acceptor)
            .max_connections(MAX_CONNECTIONS)
            // The store has left them for this port.
            .spare_descriptors(0);
        if !allowed.is_empty() {
            server = server.allow(allowed.to_vec());
        }
        let owner_check = (audience == Audience::ThisHost && allowed.is_empty()).then(Origins::new);
        server.serve(move |stream, peer| {
            let is_stranger =
                owner_check.as_ref().is_some_and(|all| all.of(&stream, peer) != Origin::Owner);
            let audience = if is_stranger { Audience::Nobody } else { audience };
            let site = Arc::clone(&site);
            let service = service_fn(move |request: Request<_>| {
                let (site, request) = (Arc::clone(&site), request.map(drop));
                async move { Ok::<_, Infallible>(site.respond(&request, audience).await) }
            });
            let exchange = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            async {
                tokio::time::timeout(EXCHANGE_TIMEOUT, exchange).await?.map_err(io::Error::other)
            }
        })
    }
}

impl Site {
    async fn respond(&self, request: &Request<()>, audience: Audience) -> Response<String> {
        const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        const TEXT: &str = "text/plain; charset=utf-8";

        let store = self.source.borrow().hosted.upgrade();
        let (status, content_type, body) = match (request.uri().path(), store) {
            ("/metrics" | "/health" | "/healthz", None) => (
                StatusCode::SERVICE_UNAVAILABLE,
                TEXT,
                "this launcher hosts no coordinator\n".into(),
            ),
            ("/metrics", Some(store)) => {
                // Jobs' names are for those who may see the page.
                let status = OptionFuture::from(audience.admits(request).then(|| self.status()))
                    .await
                    .flatten();
                let jobs = status.as_ref().map_or(&[][..], |status| &status.jobs);
                (StatusCode::OK, OPEN_METRICS, metrics::encode(&store.totals(), jobs))
            }
            // A store that is short of descriptors is still healthy: restarting it would lose the job.
            ("/health" | "/healthz", Some(store)) => {
                let shortage = report::file_shortage(&store.totals());
                (
                    StatusCode::OK,
                    TEXT,
                    shortage.map_or("ok\n".into(), |shortage| format!("ok\n{shortage}\n")),
                )
            }
            ("/", _) if !audience.admits(request) => (
                StatusCode::NOT_FOUND,
                TEXT,
                "try /metrics or /healthz; the live page needs --page here\n".into(),
            ),
            ("/", _) if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, TEXT, "the page is read-only\n".into())
            }
            ("/", _) => match self.page().await {
                Some(page) => (StatusCode::OK, "text/html; charset=utf-8", page),
                None => (
                    StatusCode::SERVICE_UNAVAILABLE,
                    TEXT,
                    "the job has no coordinator now\n".into(),
                ),
            },
            ("/page.css", _) => (StatusCode::OK, "text/css; charset=utf-8", page::STYLE.into()),
            ("/page.js", _) => {
                (StatusCode::OK, "text/javascript; charset=utf-8", page::SCRIPT.into())
            }
            _ => (StatusCode::NOT_FOUND, TEXT, "try /metrics or /healthz\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-store"),
        ];
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }

    /// On another thread, since the store or the launcher has this one.
    async fn page(&self) -> Option<String> {
        let end = self.source.borrow().end.clone();
        let status = match &end {
            Some(end) => Arc::new(self.last_status(end).await?),
            None => self.status().await?,
        };
        let page = spawn_blocking(move || page::render(&status, end.as_ref())).await.ok();
        self.viewed.send_replace(Some(Instant::now()));
        page
    }

    async fn status(&self) -> Option<Arc<Status>> {
        let mut last = self.status.lock().await;
        if last.as_ref().is_none_or(|(made, _)| made.elapsed() >= STATUS_LIFETIME) {
            let Source { endpoint, hosted, own_coordinator, .. } = self.source.borrow().clone();
            let mut status = match (hosted.upgrade(), &own_coordinator) {
                (Some(store), _) => spawn_blocking(move || store.status()).await.ok()?,
                // The job is between the stores of two rounds.
                (None, Some(_)) => Status::clone(&last.as_ref()?.1),
                (None, None) => self.client.status(endpoint?).await.ok()?,
            };
            if let Some(mut job) = own_coordinator.and_then(|own| own.describe()) {
                job.workers = status.jobs.pop().and_then(|of_round| of_round.workers);
                status.jobs.push(job);
            }
            *last = Some((Instant::now(), Arc::new(status)));
        }
        last.as_ref().map(|(_, status)| Arc::clone(status))
    }

    /// The coordinator may have ended with the job, before it could be asked about that.
    async fn last_status(&self, end: &LauncherEnd) -> Option<Status> {
        let has_coordinator = self.source.borrow().own_coordinator.is_some();
        OptionFuture::from(has_coordinator.then(|| self.status())).await;
        let mut status = Status::clone(&self.status.lock().await.as_ref()?.1);
        for job in status
            .jobs
            .iter_mut()
            .filter(|job| job.name == printable(&end.job) && job.state != end.state)
        {
            (job.state, job.state_seconds, job.roster, job.restarts_left) =
                (end.state, 0.0, None, None);
            job.nodes.clear();
            if let Some(open) = job.rounds.last_mut().filter(|r| r.ended_seconds_ago.is_none()) {
                open.ended_seconds_ago = Some(0.0);
                open.has_failed = end.state == JobState::Failed;
                open.ending = end.text.lines().map(Into::into).collect();
            }
        }
        Some(status)
    }
}

impl Audience {
    /// A web site can point a name of its own at 127.0.0.1, and would then be let in by the browser.
    fn admits(self, request: &Request<()>) -> bool {
        let host = request
            .headers()
            .get(HOST)
            .and_then(|host| host.to_str().ok()?.parse::<hyper::http::uri::Authority>().ok());
        let is_local = |host: &str| {
            host == "localhost" || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok()
        };
        match self {
            Audience::ThisHost => host.is_none_or(|host| is_local(host.host())),
            other => other == Audience::Everyone,
        }
    }
}
