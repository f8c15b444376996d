//! Runs a registry's tests on our store, and on the etcd that `tests/faults/run` names.

use std::net::SocketAddr;
use std::time::Duration;

use musterpoint::rendezvous::{Registry, View, Watch};
use musterpoint::store::Server;
use musterpoint::testing::Proxy;

use crate::raw::serve;
use crate::support::*;

/// The shortest lease that etcd gives.
pub(crate) const SILENCE: Duration = ms(2000);

pub(crate) struct Backend {
    addr: SocketAddr,
    /// Keeps the tests that share an etcd apart.
    prefix: String,
    pub(crate) store: Option<Server>,
}

impl Backend {
    pub(crate) async fn store() -> Self {
        let store = serve(Server::builder()).await;
        Self { addr: store.local_addr(), prefix: String::new(), store: Some(store) }
    }

    pub(crate) fn etcd(test: &str) -> Self {
        let addr = std::env::var("MUSTERPOINT_TEST_ETCD").expect("tests/faults/run sets this");
        Self {
            addr: addr.parse().unwrap(),
            prefix: format!("{test}-{}", std::process::id()),
            store: None,
        }
    }

    pub(crate) fn address(&self) -> String {
        self.address_at(self.addr)
    }

    pub(crate) fn open(&self) -> Registry {
        Registry::builder().silence_timeout(SILENCE).open(self.address()).unwrap()
    }

    pub(crate) fn open_behind_proxy(&self) -> (Registry, Proxy) {
        let proxy = Proxy::start(self.addr);
        let builder = Registry::builder().silence_timeout(SILENCE);
        (builder.open(self.address_at(proxy.addr())).unwrap(), proxy)
    }

    /// Until this many wait for the lock of `name`, as the status has it.
    pub(crate) async fn until_waiting(&self, name: &str, count: usize) {
        eventually(async || {
            let names = match &self.store {
                Some(store) => store.status().names,
                None => {
                    let etcd: musterpoint::rendezvous::Etcd = self.address().parse().unwrap();
                    etcd.names(ms(5000)).await.unwrap()
                }
            };
            names.iter().any(|own| own.name == name && own.waiter_count == count)
        })
        .await;
    }

    fn address_at(&self, addr: SocketAddr) -> String {
        match self.store {
            Some(_) => addr.to_string(),
            None => format!("etcd://{addr}/{}", self.prefix),
        }
    }
}

macro_rules! both_backends {
    ($(#[$attribute:meta])* async fn $name:ident($backend:ident: Backend $(,)?) $body:block) => {
        $(#[$attribute])*
        mod $name {
            use super::*;

            async fn body($backend: Backend) $body

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_store() {
                body(Backend::store().await).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "tests/faults/run runs this, with real etcd"]
            async fn on_etcd() {
                body(Backend::etcd(stringify!($name))).await;
            }
        }
    };
}
pub(crate) use both_backends;

pub(crate) fn values(view: &View) -> Vec<&str> {
    view.entries().iter().map(|entry| entry.value()).collect()
}

pub(crate) async fn until(watch: &mut Watch, condition: impl Fn(&View) -> bool) -> View {
    soon(async {
        loop {
            let view = watch.next().await.unwrap();
            if condition(&view) {
                return view;
            }
        }
    })
    .await
}
