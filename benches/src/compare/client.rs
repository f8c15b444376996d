//! Our client on our server, beside the `redis` crate's multiplexed client on Redis.

use musterpoint::store::Client;
use redis::AsyncCommands;
use tokio::task::JoinSet;

use super::report::Report;
use super::servers::{Kind, Server};
use super::{WALL, block_on};

const TASKS: usize = 64;
const ROUNDS: usize = 1000;
const VALUE: [u8; 64] = [7; 64];

pub(super) fn compare(report: &mut Report) {
    report.compare("64 tasks share a client", "redis", [(WALL, Some(1.0))], theirs, ours);
}

fn ours() -> [f64; 1] {
    block_on(async {
        let server = Server::start(Kind::Ours).await;
        let client = Client::connect(server.addr).await.unwrap();
        run(&server, client, async |client, key| {
            for _ in 0..ROUNDS {
                client.set(&key, VALUE).await.unwrap();
                assert_eq!(client.get(&key).await.unwrap(), VALUE[..]);
            }
        })
        .await
    })
}

fn theirs() -> [f64; 1] {
    block_on(async {
        let server = Server::start(Kind::Redis).await;
        let client = redis::Client::open(format!("redis://{}", server.addr)).unwrap();
        let client = client.get_multiplexed_async_connection().await.unwrap();
        run(&server, client, async |mut client, key| {
            for _ in 0..ROUNDS {
                let () = client.set(&key, &VALUE[..]).await.unwrap();
                assert_eq!(client.get::<_, Vec<u8>>(&key).await.unwrap(), VALUE);
            }
        })
        .await
    })
}

async fn run<C: Clone, Task>(
    server: &Server,
    client: C,
    task: impl Fn(C, String) -> Task,
) -> [f64; 1]
where
    Task: Future<Output = ()> + Send + 'static,
{
    let tasks = (0..TASKS).map(|index| task(client.clone(), format!("key/{index}")));
    [server.measure(async { drop(JoinSet::from_iter(tasks).join_all().await) }).await.wall]
}
