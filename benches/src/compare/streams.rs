//! Frames and connections, with a thread for each end.

use std::net::SocketAddr;
use std::time::Instant;

use futures::{SinkExt, StreamExt};
use musterpoint::{Acceptor, Framed, Server};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use super::report::Report;
use super::{WALL, block_on};

pub(super) fn compare(report: &mut Report) {
    type Stream = fn(usize, usize) -> [f64; 1];
    for (work, len, count, ours) in [
        ("Stream of 64 B frames", 64, 3_000_000, our_stream::<false> as Stream),
        ("Stream of 64 B frames, with `recv_slice`", 64, 3_000_000, our_stream::<true>),
        ("Stream of 4 KiB frames", 4096, 100_000, our_stream::<false>),
    ] {
        report.compare(
            work,
            "tokio-util",
            [(WALL, Some(2.0))],
            || their_stream(len, count),
            || ours(len, count),
        );
    }
    let level = [(WALL, Some(0.95))];
    report.compare("Stream of 1 MiB frames", "raw TCP", level, raw_stream, || {
        our_stream::<false>(1 << 20, LARGE_FRAMES)
    });
    report.compare("64 B ping-pong", "bare tokio", level, raw_ping_pong, our_ping_pong);
    report.compare("Connect and accept", "bare tokio", level, raw_connects, our_connects);
    report.compare("Connect and serve, with caps", "bare tokio", level, raw_tasks, our_tasks);
}

const LARGE_FRAMES: usize = 1000;
const PINGS: usize = 10_000;
const CONNECTS: usize = 4000;

/// Times `client` and `server` on two cores, since sharing one would change the result far more
/// than the code does.
pub(super) fn both_ends(
    client: impl AsyncFnOnce(SocketAddr) + Send,
    server: impl AsyncFnOnce(Announce) + Send,
) -> [f64; 1] {
    let ((announce, addr), started) = (std::sync::mpsc::channel(), Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(move || on_core(0, server(announce)));
        scope.spawn(move || on_core(1, client(addr.recv().unwrap())));
    });
    [started.elapsed().as_secs_f64()]
}

pub(super) type Announce = std::sync::mpsc::Sender<SocketAddr>;

pub(super) async fn bare_listener(announce: Announce) -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    announce.send(listener.local_addr().unwrap()).unwrap();
    listener
}

fn on_core<T>(nth: usize, future: impl Future<Output = T>) -> T {
    let (this_thread, mut one) = (Pid::from_raw(0), CpuSet::new());
    let allowed = sched_getaffinity(this_thread).unwrap();
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap());
    one.set(cores.nth(nth).expect("the benchmarks need two cores")).unwrap();
    sched_setaffinity(this_thread, &one).unwrap();
    block_on(future)
}

pub(super) fn over_tcp(
    client: impl AsyncFnOnce(TcpStream) + Send,
    server: impl AsyncFnOnce(TcpStream) + Send,
) -> [f64; 1] {
    both_ends(
        async |addr| client(no_delay(TcpStream::connect(addr).await.unwrap())).await,
        async |announce| {
            server(no_delay(bare_listener(announce).await.accept().await.unwrap().0)).await
        },
    )
}

pub(super) fn no_delay(stream: TcpStream) -> TcpStream {
    stream.set_nodelay(true).unwrap();
    stream
}

fn check(frame: &[u8], len: usize) {
    assert!(frame.len() == len && frame[len - 1] == 7);
}

fn their_stream(len: usize, count: usize) -> [f64; 1] {
    over_tcp(
        async |stream| {
            let (mut frames, frame) =
                (FramedWrite::new(stream, LengthDelimitedCodec::new()), vec![7; len]);
            for _ in 0..count {
                frames.feed(&frame[..]).await.unwrap();
            }
            SinkExt::<&[u8]>::flush(&mut frames).await.unwrap();
        },
        async |stream| {
            let mut frames = FramedRead::new(stream, LengthDelimitedCodec::new());
            for _ in 0..count {
                check(&frames.next().await.unwrap().unwrap(), len);
            }
        },
    )
}

fn our_stream<const BORROWED: bool>(len: usize, count: usize) -> [f64; 1] {
    over_tcp(
        async |stream| {
            let (mut frames, frame) = (Framed::new(stream), vec![7; len]);
            for _ in 0..count {
                frames.feed_bytes(&frame).await.unwrap();
            }
            frames.flush().await.unwrap();
        },
        async |stream| {
            let mut frames = Framed::new(stream);
            for _ in 0..count {
                if BORROWED {
                    check(frames.recv_slice().await.unwrap().unwrap(), len);
                } else {
                    check(&frames.recv_bytes().await.unwrap().unwrap(), len);
                }
            }
        },
    )
}

fn raw_stream() -> [f64; 1] {
    over_tcp(
        async |mut stream| {
            let block = vec![7; 1 << 20];
            for _ in 0..LARGE_FRAMES {
                stream.write_all(&block).await.unwrap();
            }
        },
        async |mut stream| {
            let mut block = vec![0; 1 << 20];
            for _ in 0..LARGE_FRAMES {
                stream.read_exact(&mut block).await.unwrap();
            }
        },
    )
}

fn raw_ping_pong() -> [f64; 1] {
    let play = async |mut stream: TcpStream, serves: bool| {
        let mut ball = [7; 64];
        for turn in 0..2 * PINGS {
            if (turn % 2 == 0) == serves {
                stream.write_all(&ball).await.unwrap();
            } else {
                stream.read_exact(&mut ball).await.unwrap();
            }
        }
    };
    over_tcp(async |stream| play(stream, true).await, async |stream| play(stream, false).await)
}

fn our_ping_pong() -> [f64; 1] {
    let play = async |stream: TcpStream, serves: bool| {
        let mut frames = Framed::new(stream);
        for turn in 0..2 * PINGS {
            if (turn % 2 == 0) == serves {
                frames.send_bytes([7; 64]).await.unwrap();
            } else {
                assert_eq!(frames.recv_bytes().await.unwrap().unwrap().len(), 64);
            }
        }
    };
    over_tcp(async |stream| play(stream, true).await, async |stream| play(stream, false).await)
}

/// Waits for the server to close each connection, so that they do not pile up in its queue.
async fn churn(connect: impl AsyncFn() -> TcpStream) {
    for _ in 0..CONNECTS {
        assert_eq!(connect().await.read(&mut [0]).await.unwrap(), 0);
    }
}

fn raw_connects() -> [f64; 1] {
    both_ends(
        async |addr| churn(async || no_delay(TcpStream::connect(addr).await.unwrap())).await,
        async |announce| {
            let listener = bare_listener(announce).await;
            for _ in 0..CONNECTS {
                no_delay(listener.accept().await.unwrap().0);
            }
        },
    )
}

fn our_connects() -> [f64; 1] {
    both_ends(
        async |addr| churn(async || musterpoint::connect(addr).await.unwrap()).await,
        async |announce| {
            let acceptor = Acceptor::bind("127.0.0.1:0").await.unwrap();
            announce.send(acceptor.local_addr()).unwrap();
            for _ in 0..CONNECTS {
                acceptor.accept().await.unwrap();
            }
        },
    )
}

async fn visit(mut stream: TcpStream) -> TcpStream {
    stream.write_u8(7).await.unwrap();
    stream
}

async fn host(mut stream: TcpStream) -> std::io::Result<()> {
    stream.read_u8().await.map(drop)
}

fn raw_tasks() -> [f64; 1] {
    both_ends(
        async |addr| {
            churn(async || visit(no_delay(TcpStream::connect(addr).await.unwrap())).await).await
        },
        async |announce| {
            let (listener, mut last) = (bare_listener(announce).await, None);
            for _ in 0..CONNECTS {
                last = Some(tokio::spawn(host(no_delay(listener.accept().await.unwrap().0))));
            }
            last.unwrap().await.unwrap().unwrap();
        },
    )
}

fn our_tasks() -> [f64; 1] {
    let (done, stop) = tokio::sync::oneshot::channel::<()>();
    both_ends(
        async |addr| {
            churn(async || visit(musterpoint::connect(addr).await.unwrap()).await).await;
            drop(done);
        },
        async |announce| {
            let acceptor = Acceptor::bind("127.0.0.1:0").await.unwrap();
            announce.send(acceptor.local_addr()).unwrap();
            let server =
                Server::new(acceptor).max_connections(1000).max_connections_per_address(100);
            server.shutdown_on(stop).serve(|stream, _| host(stream)).await.unwrap();
        },
    )
}
