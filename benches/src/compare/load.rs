//! Clients that send prepared bytes to either server, and check every byte of the replies.

use std::cell::RefCell;
use std::io::ErrorKind::WouldBlock;
use std::net::SocketAddr;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;

/// An overflow of the accept queue would measure the kernel's retransmissions.
pub(super) const WAVE: usize = 2048;

/// Protocol bytes under construction.
#[derive(Default)]
pub(super) struct Wire(pub(super) Vec<u8>);

impl Wire {
    pub(super) fn byte(mut self, byte: u8) -> Self {
        self.0.push(byte);
        self
    }

    pub(super) fn number(mut self, number: usize) -> Self {
        self.0.extend((number as u64).to_le_bytes());
        self
    }

    pub(super) fn field(self, bytes: &[u8]) -> Self {
        let mut wire = self.number(bytes.len());
        wire.0.extend(bytes);
        wire
    }

    pub(super) fn key(self, kind: &str, index: usize) -> Self {
        self.field(format!("/default_pg/0/cpu/{kind}/{index}").as_bytes())
    }
}

pub(super) struct Rank {
    pub(super) index: usize,
    stream: TcpStream,
}

impl Rank {
    pub(super) async fn exchange(&mut self, request: &Wire, reply: &Wire) {
        thread_local!(static CHUNK: RefCell<Vec<u8>> = RefCell::new(vec![0; 1 << 20]));

        self.stream.write_all(&request.0).await.unwrap();
        let mut expected = &reply.0[..];
        while !expected.is_empty() {
            self.stream.readable().await.unwrap();
            CHUNK.with_borrow_mut(|chunk| match self.stream.try_read(chunk) {
                Err(error) if error.kind() == WouldBlock => {}
                Ok(len @ 1..) => {
                    expected = expected.strip_prefix(&chunk[..len]).expect("a wrong reply")
                }
                other => panic!("the server hung up: {other:?}"),
            });
        }
    }

    async fn connect(server: SocketAddr, index: usize) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_nodelay(true).unwrap();
        // No TIME_WAIT is left to slow the next run.
        socket2::SockRef::from(&socket).set_linger(Some(std::time::Duration::ZERO)).unwrap();
        socket.bind(source(index)).unwrap();
        let mut rank = Self { index, stream: socket.connect(server).await.unwrap() };
        rank.exchange(&Wire(b"\x00\xce\xf7\x85\x3c\x0dping".into()), &Wire(b"ping".into())).await;
        rank
    }
}

/// Many source addresses keep the kernel's search for a free port out of the figures.
pub(super) fn source(index: usize) -> SocketAddr {
    ([127, 0, 2, (index % 64) as u8], 0).into()
}

pub(super) async fn connect_all(server: SocketAddr, count: usize) -> Vec<Rank> {
    let mut ranks = Vec::new();
    while ranks.len() < count {
        let wave = (ranks.len()..count).take(WAVE).map(|index| Rank::connect(server, index));
        ranks.extend(JoinSet::from_iter(wave).join_all().await);
    }
    ranks.sort_by_key(|rank| rank.index);
    ranks
}

/// Runs `script` for every rank at once. The ranks are given back so that they stay connected.
pub(super) async fn run_all(
    ranks: Vec<Rank>,
    script: impl AsyncFn(&mut Rank) + 'static,
) -> Vec<Rank> {
    let (script, mut tasks) = (std::rc::Rc::new(script), JoinSet::new());
    for mut rank in ranks {
        let script = script.clone();
        tasks.spawn_local(async move {
            script(&mut rank).await;
            rank
        });
    }
    tasks.join_all().await
}
