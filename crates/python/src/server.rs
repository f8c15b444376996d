//! A store in this process.

use std::sync::Mutex;

use futures::future::OptionFuture;
use musterpoint::store::internal::bind_reachable;
use musterpoint::{Endpoint, store};
use musterpoint_util::lock;
use pyo3::prelude::*;

use crate::arguments::{blocks, invalid, security};
use crate::call::Call;
use crate::error::of_system;
use crate::process::{Local, shared};
use crate::sockets::Served;

#[pyclass(frozen, module = "musterpoint._native")]
pub(crate) struct Server {
    server: Local<Mutex<Option<(store::Server, Served)>>>,
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    port: u16,
}

#[pymethods]
impl Server {
    #[staticmethod]
    fn bind(address: &str, allow: Vec<String>) -> PyResult<Call> {
        let endpoint: Endpoint = address.parse().map_err(invalid)?;
        let shared = shared()?;
        let mut builder = store::Server::builder().security(security()?);
        if let Some(blocks) = blocks(&allow)? {
            builder = builder.allow(blocks);
        }
        Ok(Call::new(async move {
            let server = builder.listen(bind_reachable(endpoint).await.map_err(of_system)?);
            let served = lock(&shared.sockets).serve(server.local_addrs());
            Ok(Self {
                address: server.local_addr().to_string(),
                port: server.local_addr().port(),
                server: Local::new(Mutex::new(Some((server, served)))),
            })
        }))
    }

    fn close(&self) -> Call {
        let server = self.server.get().ok().and_then(|server| lock(server).take());
        Call::new(async {
            OptionFuture::from(server.map(|(server, _)| server.shutdown())).await;
            Ok(())
        })
    }
}
