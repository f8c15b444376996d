//! Small calls on one connection, with a thread for each end.

use std::future::{pending, ready};

use futures::StreamExt;
use musterpoint::{Framed, calls};
use tarpc::server::Channel;
use tarpc::tokio_serde::formats::Bincode;
use tokio::task::JoinSet;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::WALL;
use super::report::Report;
use super::streams::{bare_listener, both_ends, no_delay, over_tcp};

const TASKS: usize = 64;
const CALLS_EACH: usize = 500;
const CALLS_IN_TURN: usize = 10_000;
/// Each request is this text, and each reply a small number.
const TEXT: &str = "musterpoint.benches.Length.v1.Of";

pub(super) fn compare(report: &mut Report) {
    let (work, shared) = ("64 tasks call on one connection", || ours(TASKS, CALLS_EACH));
    report.compare(work, "tarpc", [(WALL, Some(2.0))], with_tarpc, shared);
    report.compare(
        &format!("{work}, beside gRPC"),
        "tonic",
        [(WALL, Some(3.0))],
        with_tonic,
        shared,
    );
    report.compare("One call at a time", "our bare frames", [(WALL, Some(0.91))], bare, || {
        ours(1, CALLS_IN_TURN)
    });
}

async fn in_tasks<Task: Future<Output = ()> + Send + 'static>(
    count: usize,
    task: impl Fn() -> Task,
) {
    JoinSet::from_iter((0..count).map(|_| task())).join_all().await;
}

fn ours(tasks: usize, calls_each: usize) -> [f64; 1] {
    over_tcp(
        async |stream| {
            let client = calls::Client::<String, usize>::new(Framed::new(stream).postcard());
            let task = async move |client: calls::Client<_, _>| {
                for _ in 0..calls_each {
                    assert_eq!(client.call(TEXT.into()).await.unwrap(), TEXT.len());
                }
            };
            in_tasks(tasks, || {
                let client = client.clone();
                async move { task(client).await }
            })
            .await;
        },
        async |stream| {
            let handler = |text: String| ready(text.len());
            calls::serve(Framed::new(stream).postcard(), pending(), handler).await.unwrap();
        },
    )
}

fn bare() -> [f64; 1] {
    over_tcp(
        async |stream| {
            let mut frames = Framed::new(stream);
            for _ in 0..CALLS_IN_TURN {
                frames.send_bytes(TEXT).await.unwrap();
                assert_eq!(frames.recv_slice().await.unwrap().unwrap(), [TEXT.len() as u8]);
            }
        },
        async |stream| {
            let mut frames = Framed::new(stream);
            while let Some(len) = frames.recv_slice().await.unwrap().map(<[u8]>::len) {
                frames.send_bytes([len as u8]).await.unwrap();
            }
        },
    )
}

#[tarpc::service]
trait Length {
    async fn of(text: String) -> usize;
}

#[derive(Clone)]
struct Counter;

impl Length for Counter {
    async fn of(self, _: tarpc::context::Context, text: String) -> usize {
        text.len()
    }
}

/// As in tarpc's own example, with a task for each request.
fn with_tarpc() -> [f64; 1] {
    over_tcp(
        async |stream| {
            let transport = tarpc::serde_transport::Transport::from((stream, Bincode::default()));
            let client = LengthClient::new(tarpc::client::Config::default(), transport).spawn();
            in_tasks(TASKS, || {
                let client = client.clone();
                async move {
                    for _ in 0..CALLS_EACH {
                        assert_eq!(
                            client.of(tarpc::context::current(), TEXT.into()).await.unwrap(),
                            TEXT.len()
                        );
                    }
                }
            })
            .await;
        },
        async |stream| {
            let transport = tarpc::serde_transport::Transport::from((stream, Bincode::default()));
            let requests =
                tarpc::server::BaseChannel::with_defaults(transport).execute(Counter.serve());
            requests.for_each(async |request| drop(tokio::spawn(request))).await;
        },
    )
}

/// gRPC's health check has that shape, and its code comes ready-made.
fn with_tonic() -> [f64; 1] {
    let (done, stop) = tokio::sync::oneshot::channel::<()>();
    both_ends(
        async |addr| {
            let channel = tonic::transport::Channel::from_shared(format!("http://{addr}")).unwrap();
            let client = HealthClient::new(channel.connect().await.unwrap());
            in_tasks(TASKS, || {
                let mut client = client.clone();
                async move {
                    for _ in 0..CALLS_EACH {
                        let reply = client.check(HealthCheckRequest { service: TEXT.into() }).await;
                        assert_eq!(reply.unwrap().get_ref().status, 1);
                    }
                }
            })
            .await;
            drop(done);
        },
        async |announce| {
            let (reporter, health) = tonic_health::server::health_reporter();
            reporter.set_service_status(TEXT, tonic_health::ServingStatus::Serving).await;
            let stream = no_delay(bare_listener(announce).await.accept().await.unwrap().0);
            let incoming = futures::stream::iter([std::io::Result::Ok(stream)])
                .chain(futures::stream::pending());
            let serving = tonic::transport::Server::builder()
                .add_service(health)
                .serve_with_incoming(incoming);
            tokio::select! {
                _ = stop => {}
                result = serving => result.unwrap(),
            }
        },
    )
}
