//! Every operation of our client, with the results that both servers must give.

use std::time::Duration;

use musterpoint::store::{Client, ErrorKind};
use tokio::try_join;

pub(crate) async fn tour(endpoint: &str) -> crate::Result {
    let root = Client::builder()
        .security(musterpoint::Security::from_env()?)
        .timeout(Duration::from_secs(30))
        .connect(endpoint)
        .await?;
    let store = root.with_prefix("tour");
    let workers = store.register_worker().await?;
    let (hasty, before) = (store.with_timeout(Duration::from_millis(300)), store.num_keys().await?);
    store.ping().await?;

    store.set("text", "a").await?;
    store.append("text", "b").await?;
    assert_eq!(store.compare_set("text", "wrong", "c").await?, "ab");
    assert_eq!(store.compare_set("text", "ab", "c").await?, "c");
    for (key, desired, result) in [("text", "c", "c"), ("gone", "c", ""), ("gone", "d", "")] {
        assert_eq!(store.compare_set(key, "c", desired).await?, result);
    }
    assert_eq!((store.add("n", 5).await?, store.add("n", -7).await?), (5, -2));
    let large = vec![7; 8 << 20];
    store.multi_set([("empty", &[][..]), ("large", &large)]).await?;
    assert!(store.multi_get(["n", "empty", "large"]).await? == [&b"-2"[..], b"", &large]);
    assert_eq!(store.try_get("empty").await?.as_deref(), Some(&[][..]));
    assert_eq!(store.try_get("absent").await?, None);
    assert!(store.check(["text", "n"]).await? && !store.check(["text", "absent"]).await?);
    assert!(store.delete("large").await? && !store.delete("large").await?);
    assert_eq!(store.list_keys().await?, ["empty", "n", "text"]);
    assert_eq!(store.num_keys().await?, before + 3);

    let after_a_timeout = async {
        assert_eq!(hasty.queue_pop("idle").await.unwrap_err().kind(), ErrorKind::TimedOut);
        store.set("late", "here").await?;
        store.queue_push("q", "first").await
    };
    let (late, item, ()) = try_join!(store.get("late"), store.queue_pop("q"), after_a_timeout)?;
    assert_eq!([late, item], ["here", "first"]);
    // The connection for waits is open by now, so a slow handshake cannot use up this one's time.
    let error = hasty.wait(["absent", "text", "gone\n"]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_eq!(error.absent_keys(), ["absent", "gone\n"]);
    assert!(error.to_string().ends_with(r#"2 absent keys: "absent" "gone\n""#), "{error}");

    store.queue_push("q", "").await?;
    assert_eq!(store.queue_len("q").await?, 1);
    assert_eq!(store.try_queue_pop("q").await?.as_deref(), Some(&[][..]));
    assert_eq!(store.try_queue_pop("q").await?, None);

    for store in [&root, &store] {
        try_join!(store.barrier("meet", 3), store.barrier("meet", 3), store.barrier("meet", 3))?;
    }
    store.wait_for_workers(workers).await?;
    let error = hasty.wait_for_workers(99).await.unwrap_err().to_string();
    assert!(error.ends_with("of 99 arrived"), "{error}");
    println!("toured");
    Ok(())
}

pub(crate) async fn meet_prefixed(endpoint: &str, key: &str, size: usize) -> crate::Result {
    Ok(Client::connect(endpoint).await?.with_prefix("p").barrier(key, size).await?)
}

pub(crate) async fn push(endpoint: &str) -> crate::Result {
    let store = Client::connect(endpoint).await?;
    let pushed = store.queue_push("q", "item").await;
    // A call that the server lacks must not cost the connection.
    store.ping().await?;
    pushed?;
    println!("{}", store.queue_len("q").await?);
    Ok(())
}
