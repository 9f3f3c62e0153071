//! What everything else stands on: locks and threads, waiting, and the panic policy.

pub(crate) mod console;
pub(crate) mod lease;
pub(crate) mod sync;
#[cfg(all(test, not(shuttle)))]
mod tests;
pub(crate) mod time;
pub(crate) mod unwind;
pub(crate) mod wait;
