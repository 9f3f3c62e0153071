//! The one door to locks, atomics and threads, so that a model checker can replace them.
//!
//! No user code runs under a lock of ours, so poisoning carries no information and is ignored.

use std::sync::{PoisonError, TryLockError};
use std::time::Instant;
use std::{sync as imp, thread as imp_thread};

pub(crate) use ::thread_local::ThreadLocal;
pub(crate) use imp::{MutexGuard, atomic};
pub(crate) use std::thread_local;

pub(crate) mod thread {
    pub(crate) use super::imp_thread::*;
}

pub(crate) use std::hint::spin_loop;

/// How many `rounds` to look before sleeping.
pub(crate) const fn patience(rounds: u32) -> u32 {
    rounds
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

/// A lock for sections of a few nanoseconds. It takes one atomic step where `Mutex` takes two, and
/// under contention its holders take turns in bursts.
pub(crate) struct BriefLock<T>(spin::mutex::SpinMutex<T>);

pub(crate) type BriefGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

impl<T> BriefLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> BriefGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> BriefGuard<'_, T> {
        let mut pause = Pause::default();
        loop {
            pause.wait();
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}

/// Waits for a thread that is a few instructions from done, unless it has been preempted.
#[derive(Default)]
pub(crate) struct Pause(u32);

impl Pause {
    pub(crate) fn wait(&mut self) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            ..=4 => (0..4 << self.0).for_each(|_| spin_loop()),
            ..=100 => thread::yield_now(),
            // Yielding never lets a thread of lower priority run.
            _ => thread::sleep(std::time::Duration::from_micros(50)),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Condvar(imp::Condvar);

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
