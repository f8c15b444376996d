//! Follows the keys under a prefix, from whichever member of etcd is in touch with the others.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use etcdrs::client::WatchEvent;
use etcdrs::{Client, Revision};
use futures::future::ready;
use futures::{FutureExt, Stream, StreamExt, stream};
use musterpoint_util::timeout;
use tokio::time::sleep;

use super::access::{Access, PAUSE};
use crate::etcd::names::{Update, entry_of, id_in, list};

/// The largest set takes 256 requests.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// All the keys, and then each change. After any failure it begins again, so it never ends.
pub(super) fn follow(access: &Access, prefix: &str) -> impl Stream<Item = Update> {
    let listings = stream::unfold(false, move |has_failed| async move {
        if has_failed {
            sleep(PAUSE).await;
        }
        let listing = async |client| Ok((list(&client, prefix).await?, client));
        let listed = access.insist(LIST_TIMEOUT, listing).await;
        access.note_answer();
        Some((listed, true))
    });
    listings.flat_map(move |((records, revision), client)| {
        let all = Update::All(records.iter().filter_map(entry_of).collect());
        let changes = changes(&client, prefix, revision);
        stream::once(ready(all)).chain(changes.take_until(out_of_touch(access, client, prefix)))
    })
}

/// Those after `revision`, until the watch fails.
fn changes(
    client: &Client,
    prefix: &str,
    revision: Revision,
) -> impl Stream<Item = Update> + use<> {
    let next = Revision::new(revision.get().saturating_add(1)).unwrap_or(revision);
    // etcdrs panics at an answer that lacks a field which etcd always sends.
    let events = AssertUnwindSafe(client.watch().prefix(prefix).start_revision(next).start());
    let events = events.catch_unwind().scan((), |(), event| ready(event.ok().and_then(Result::ok)));
    events.filter_map(|event| {
        ready(match event {
            WatchEvent::Put { record, .. } => entry_of(&record).map(Update::Put),
            WatchEvent::Delete { key, .. } => id_in(key.key()).map(Update::Delete),
            WatchEvent::Progress { .. } => None,
        })
    })
}

/// A member that is frozen or cut off keeps its watches open, and tells them nothing.
async fn out_of_touch(access: &Access, client: Client, prefix: &str) {
    loop {
        sleep(access.interval()).await;
        let read = AssertUnwindSafe(client.get(prefix).into_future()).catch_unwind();
        if !matches!(timeout(access.request_timeout(), read).await, Ok(Ok(Ok(_)))) {
            return;
        }
    }
}
