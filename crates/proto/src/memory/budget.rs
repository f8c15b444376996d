//! Bounds the work of a turn, without a clock.
//!
//! Work is counted in estimated nanoseconds of an optimised build. The estimates need only be right
//! within a few times, since a full turn is a hundredth of the 50 ms that nobody should wait.

/// Decoding a small request, or finding one key in a store that outgrows the processor's caches.
pub(crate) const PER_KEY: usize = 100;
/// Passing one entry of a list, such as the waits on a key.
pub(crate) const PER_ENTRY: usize = 20;

/// The work of copying or comparing `len` bytes.
pub(crate) const fn for_bytes(len: usize) -> usize {
    len / 4
}

/// The work that one turn may do.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    limit: usize,
    spent: usize,
}

impl Budget {
    /// For a turn that only one connection at a time may take.
    pub const FULL: Self = Self::new(500_000);
    /// For a turn that costs about as much as its own read and write, and so needs no permission.
    pub const SMALL: Self = Self::new(20_000);
    pub(crate) const UNLIMITED: Self = Self::new(usize::MAX);

    /// A budget of about `nanoseconds`.
    pub const fn new(nanoseconds: usize) -> Self {
        Self { limit: nanoseconds, spent: 0 }
    }

    /// The work done so far.
    pub fn spent(&self) -> usize {
        self.spent
    }

    /// Whether this is at least a [`FULL`](Self::FULL) budget.
    #[inline]
    pub fn is_full_turn(&self) -> bool {
        self.limit >= Self::FULL.limit
    }

    /// Whether the work so far would have fitted a [`SMALL`](Self::SMALL) budget.
    #[inline]
    pub fn was_small(&self) -> bool {
        self.spent <= Self::SMALL.limit
    }

    /// Whether nothing is left.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.spent >= self.limit
    }

    /// Counts `work`.
    #[inline]
    pub fn spend(&mut self, work: usize) {
        self.spent = self.spent.saturating_add(work);
    }

    /// Counts the work of moving `len` bytes.
    #[inline]
    pub fn spend_on_bytes(&mut self, len: usize) {
        self.spend(for_bytes(len));
    }

    /// A budget of the same size, with nothing spent.
    pub(crate) fn renewed(&self) -> Self {
        Self::new(self.limit)
    }

    /// Whether a step that cannot be split may start. A full turn takes any, or none ever would.
    #[inline]
    pub(crate) fn affords(&self, work: usize) -> bool {
        self.is_full_turn() || self.spent + work <= self.limit
    }
}
