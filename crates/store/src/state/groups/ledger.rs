//! Counts the memory of groups against the store's limit, for as long as anything refers to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

#[derive(Debug, Default)]
pub(super) struct Ledger(Arc<AtomicUsize>);

#[derive(Debug)]
pub(super) struct Charge {
    ledger: Ledger,
    bytes: usize,
}

impl Ledger {
    #[inline]
    pub(super) fn total(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(super) fn charge(&self, bytes: usize) -> Charge {
        self.0.fetch_add(bytes, Relaxed);
        Charge { ledger: Self(Arc::clone(&self.0)), bytes }
    }

    /// Counts `data` once, until the last member has been sent it.
    pub(super) fn share(&self, data: Vec<u8>) -> Bytes {
        struct Charged(Vec<u8>, #[expect(dead_code, reason = "held for its drop")] Charge);
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let charge = self.charge(data.len());
        Bytes::from_owner(Charged(data, charge))
    }
}

impl Charge {
    pub(super) fn add(&mut self, bytes: usize) -> usize {
        self.ledger.0.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.ledger.0.fetch_sub(self.bytes, Relaxed);
    }
}
