//! Many clients at once, and clients that are made to be killed.

use std::time::Duration;

use musterpoint::rendezvous::Group;
use musterpoint::store::Client;
use tokio::task::JoinSet;

pub(crate) async fn storm(store: &str, clients: usize) -> crate::Result {
    let mut tasks = JoinSet::new();
    for _ in 0..clients {
        let store = store.to_owned();
        tasks.spawn(async {
            let client = Client::builder().timeout(Duration::from_secs(120)).connect(store).await?;
            client.add("in", 1).await.map(|_| client)
        });
    }
    tokio::task::yield_now().await;
    println!("dialing");
    let connected = tasks.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    println!("{} connected", connected.len());
    Ok(())
}

/// Writes numbered records and prints each that is acknowledged, while it holds a wait, a barrier
/// arrival and a place in a group, and has large values under way.
pub(crate) async fn churn(store: &str, name: &str) -> crate::Result {
    let client = Client::connect(store).await?;
    let records = async {
        for number in 0_u64.. {
            client.append("log", format!("{name}.{number} ")).await?;
            println!("{name}.{number}");
        }
        crate::Result::Ok(())
    };
    let large = async {
        for fill in (0..=255).cycle() {
            client.set("large", vec![fill; 1 << 20]).await?;
            let value = client.get("large").await?;
            assert!(value == vec![value[0]; 1 << 20], "a torn value");
        }
        crate::Result::Ok(())
    };
    let groups = async {
        loop {
            if let Ok(mut group) = Group::builder("churn", 2).join(store).await {
                while group.all_gather([0; 4096]).await.is_ok() {}
            }
        }
    };
    tokio::select! {
        ended = records => ended,
        ended = large => ended,
        ended = client.wait([name]) => Ok(ended?),
        ended = client.barrier("never", 1000) => Ok(ended?),
        ended = groups => ended,
    }
}

pub(crate) async fn crowd(endpoint: &str, tasks: usize) -> crate::Result {
    let store = Client::connect(endpoint).await?.with_timeout(std::time::Duration::from_secs(60));
    let mut crowd = tokio::task::JoinSet::new();
    for index in 0..tasks {
        let store = store.clone();
        crowd.spawn(async move {
            assert_eq!(store.try_get(format!("k/{index}")).await?, None);
            store.add("waiting", 1).await?;
            assert_eq!(store.get(format!("k/{index}")).await?, index.to_string());
            store.barrier("all", tasks).await?;
            store.with_prefix("p").barrier("all", tasks).await
        });
    }
    while store.add("waiting", 0).await? < tasks as i64 {}
    // In reverse, so that the first keys to come are those of the calls that came last.
    for index in (0..tasks).rev() {
        store.set(format!("k/{index}"), index.to_string()).await?;
    }
    println!("{} passed", crowd.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?.len());
    Ok(())
}
