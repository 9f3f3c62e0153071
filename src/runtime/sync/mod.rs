//! The one door to locks, atomics and threads, so that a model checker can replace them.
//!
//! No user code runs under a lock of ours, so poisoning carries no information and is ignored.

use std::io;
use std::sync::{PoisonError, TryLockError};

use super::time::Instant;

#[cfg_attr(not(shuttle), path = "native.rs")]
#[cfg_attr(shuttle, path = "modelled.rs")]
mod backend;
#[cfg(not(shuttle))]
mod per_thread;

use backend::imp;
pub(crate) use backend::imp::MutexGuard;
pub(crate) use backend::{
    BriefGuard, BriefLock, ThreadLocal, atomic, patience, preemption_point, spin_loop, thread,
    thread_local,
};

/// False in a browser, whose one thread can neither sleep nor start another.
pub(crate) const HAS_THREADS: bool = !cfg!(all(target_family = "wasm", target_os = "unknown"));

/// Why something that needs a thread is refused there.
pub(crate) const NO_THREADS: &str =
    "it needs a thread, and this target has none: use the `sync` dispatcher, `Manual` or an inbox";

/// Starts a thread. `run` is boxed, so that the code for this is compiled once.
pub(crate) fn spawn(
    thread: thread::Builder,
    run: Box<dyn FnOnce() + Send>,
) -> io::Result<thread::JoinHandle<()>> {
    match HAS_THREADS {
        true => thread.spawn(run),
        false => Err(io::Error::new(io::ErrorKind::Unsupported, NO_THREADS)),
    }
}

/// As `spawn`, for a thread that needs only a name.
pub(crate) fn spawn_named(
    name: &str,
    run: Box<dyn FnOnce() + Send>,
) -> io::Result<thread::JoinHandle<()>> {
    spawn(thread::Builder::new().name(name.into()), run)
}

/// A number that no other call returns, and never 0.
pub(crate) fn next_id() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

#[derive(Debug, Default)]
#[cfg_attr(
    not(all(feature = "disk", feature = "kafka")),
    allow(dead_code, reason = "for those stores")
)]
pub(crate) struct Condvar(imp::Condvar);

#[cfg_attr(
    not(all(feature = "disk", feature = "kafka")),
    allow(dead_code, reason = "for those stores")
)]
impl Condvar {
    /// Waits for a notification, or until `deadline` if there is one. May wake for no reason.
    pub(crate) fn wait<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        deadline: Option<Instant>,
    ) -> MutexGuard<'a, T> {
        let Some(deadline) = deadline else {
            return self.0.wait(guard).unwrap_or_else(PoisonError::into_inner);
        };
        let left = deadline.saturating_duration_since(Instant::now());
        let woken = self.0.wait_timeout(guard, left);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}
