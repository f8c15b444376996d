//! Makes the C library give memory back to the system when the store frees it.

use std::convert::Infallible;
use std::time::Duration;

use musterpoint::store::Server;

const TRIM_INTERVAL: Duration = Duration::from_secs(1);
const MIN_FREED: usize = 1 << 20;

/// glibc starts out mapping each large allocation by itself, and unmapping it when it is freed. But
/// after the first such free it moves them to its heap, where any survivor keeps all below it
/// resident. Setting the threshold turns that off. The store allocates nearly all that it keeps in
/// blocks over this size.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code, reason = "no kept crate wraps mallopt")]
pub(crate) fn return_freed_memory() {
    // SAFETY: the call takes two integers, and no other thread has been started yet.
    unsafe { nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 128 << 10) };
}

/// Other allocators do that unasked.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn return_freed_memory() {}

/// Smaller blocks, such as the index's, stay in the heap, and so does a large one that fits a hole there.
pub(crate) async fn trim_as_data_is_freed(store: &Server) -> Infallible {
    // Each fall brings two trims, since the store frees some of it later, in the background.
    let mut earlier = [0; 2];
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        let used = store.totals().memory_bytes;
        if earlier.iter().any(|before: &usize| before.saturating_sub(used) >= MIN_FREED) {
            trim();
        }
        earlier = [earlier[1], used];
    }
}

#[allow(unsafe_code, reason = "no kept crate wraps malloc_trim")]
fn trim() {
    // SAFETY: the call takes an integer, and touches only memory that is free.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
