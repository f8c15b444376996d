//! Values that the store has dropped while an unread reply still refers to them.
//!
//! They stay on the books until that reply is gone. Otherwise every client that does not read could
//! keep another storeful of old values alive.

use std::collections::VecDeque;

use bytes::Bytes;

/// Each turn looks at this many, so that none pays for all of them.
const SWEEP_STEP: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Retired {
    values: VecDeque<Bytes>,
    cost: usize,
}

impl Retired {
    #[inline]
    pub(super) fn cost(&self) -> usize {
        self.cost
    }

    pub(super) fn add(&mut self, value: Bytes) {
        if !value.is_empty() && !value.is_unique() {
            self.cost += value.len();
            self.values.push_back(value);
        }
    }

    #[inline]
    pub(super) fn sweep_some(&mut self) {
        self.sweep(SWEEP_STEP);
    }

    pub(super) fn sweep(&mut self, most: usize) {
        for _ in 0..most.min(self.values.len()) {
            let Some(value) = self.values.pop_front() else { return };
            self.cost -= value.len();
            self.add(value);
        }
    }
}
