//! The `--metrics` port: Prometheus metrics, a health check and the live page.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, HeaderValue, X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use musterpoint::acceptor::Cidr;
use musterpoint::store::internal::{Origin, Origins, is_loopback_only};
use musterpoint::{Acceptor, Endpoint, Security, store};
use musterpoint_launcher::{Source, report};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;

use crate::{metrics, page};

/// Scrapers are few and quick. These keep anyone else from using up the store's descriptors.
const MAX_CONNECTIONS: usize = 64;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// However many people watch, the store is described no more often than this.
const PAGE_LIFETIME: Duration = Duration::from_millis(250);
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
}

struct Site {
    source: watch::Receiver<Source>,
    /// For a coordinator on another node.
    client: store::ClientBuilder,
    page: Mutex<Option<(Instant, Option<String>)>>,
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
        let site = Arc::new(Site { source, client, page: Mutex::default() });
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
                (StatusCode::OK, OPEN_METRICS, metrics::encode(&store.totals()))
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

    async fn page(&self) -> Option<String> {
        let mut page = self.page.lock().await;
        if page.as_ref().is_none_or(|(made, _)| made.elapsed() >= PAGE_LIFETIME) {
            let html = self.render().await;
            *page = Some((Instant::now(), html));
        }
        page.as_ref()?.1.clone()
    }

    /// On another thread, since the store or the launcher has this one.
    async fn render(&self) -> Option<String> {
        let Source { endpoint, hosted } = self.source.borrow().clone();
        let rendering = match hosted.upgrade() {
            Some(store) => spawn_blocking(move || page::render(&store.status())),
            None => {
                let status = self.client.status(endpoint?).await.ok()?;
                spawn_blocking(move || page::render(&status))
            }
        };
        rendering.await.ok()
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
