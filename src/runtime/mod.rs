//! What everything else stands on: locks and threads, waiting, and the panic policy.

pub(crate) mod confined;
pub(crate) mod console;
pub(crate) mod id_map;
pub(crate) mod lease;
pub(crate) mod sync;
#[cfg(all(test, not(shuttle)))]
mod tests;
pub(crate) mod time;
pub(crate) mod unwind;
pub(crate) mod wait;

/// Marks a branch as seldom taken, so that the compiler keeps its registers for the other.
#[cold]
#[inline]
pub(crate) fn cold_path() {}
