//! Counts buffers for as long as anything refers to them, such as a reply that is still unread.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use musterpoint_util::lock;

/// A smaller buffer is freed on the spot, which takes next to no time.
const MIN_POOLED: usize = 256 << 10;

/// A count of bytes. It is atomic because drivers drop replies outside their lock on the store.
#[derive(Debug)]
pub(crate) struct Ledger {
    total: Arc<AtomicUsize>,
    pool: Arc<Pool>,
}

/// Bytes that count in a [`Ledger`] until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl Ledger {
    pub(crate) fn new(pool: &Arc<Pool>) -> Self {
        Self { total: Arc::default(), pool: Arc::clone(pool) }
    }

    #[inline]
    pub(crate) fn total(&self) -> usize {
        self.total.load(Relaxed)
    }

    pub(crate) fn charge(&self, bytes: usize) -> Charge {
        let mut charge = Charge { total: Arc::clone(&self.total), bytes: 0 };
        charge.add(bytes);
        charge
    }

    /// Counts `data` once, until the last clone or slice of the result is dropped.
    pub(crate) fn share(&self, data: impl Into<Bytes>) -> Bytes {
        let data = data.into();
        let _charge = self.charge(data.len());
        Bytes::from_owner(Counted { data, pool: Arc::clone(&self.pool), _charge })
    }
}

impl Charge {
    pub(crate) fn add(&mut self, bytes: usize) {
        self.total.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

struct Counted {
    data: Bytes,
    pool: Arc<Pool>,
    _charge: Charge,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if self.data.len() >= MIN_POOLED
            && let Ok(mut buffer) = std::mem::take(&mut self.data).try_into_mut()
        {
            buffer.clear();
            self.pool.put(buffer.into());
        }
    }
}

/// Large buffers that are no longer in use.
///
/// The next large request reuses one, which spares it the page faults of fresh memory. The rest are
/// freed a few at a time, since giving a gigabyte back to the system takes a tenth of a second.
#[derive(Debug, Default)]
pub(crate) struct Pool {
    buffers: Mutex<Vec<Vec<u8>>>,
    bytes: AtomicUsize,
}

impl Pool {
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn put(&self, mut buffer: Vec<u8>) {
        buffer.clear();
        self.bytes.fetch_add(buffer.capacity(), Relaxed);
        lock(&self.buffers).push(buffer);
    }

    /// One of the newest buffers whose capacity `fits`.
    pub(crate) fn take(&self, fits: impl Fn(usize) -> bool) -> Option<Vec<u8>> {
        const SEARCHED: usize = 16;

        let mut buffers = lock(&self.buffers);
        let mut newest = (0..buffers.len()).rev().take(SEARCHED);
        let index = newest.find(|&index| fits(buffers[index].capacity()))?;
        self.bytes.fetch_sub(buffers[index].capacity(), Relaxed);
        Some(buffers.swap_remove(index))
    }
}
