//! What everything else stands on: locks and threads, waiting, and the panic policy.

pub(crate) mod console;
pub(crate) mod lease;
pub(crate) mod sync;
pub(crate) mod time;
pub(crate) mod unwind;
pub(crate) mod wait;
