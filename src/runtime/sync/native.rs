//! The locks, atomics and threads of a normal build.

pub(crate) use std::hint::spin_loop;
pub(crate) use std::sync::atomic;
pub(crate) use std::{sync as imp, thread_local};

pub(crate) use super::per_thread::ThreadLocal;

pub(crate) mod thread {
    pub(crate) use std::thread::*;

    pub(crate) fn is_finished(thread: &JoinHandle<()>) -> bool {
        thread.is_finished()
    }
}

/// Where a model checker may run another thread.
#[inline(always)]
pub(crate) fn preemption_point() {}

/// How many `rounds` to look before sleeping.
pub(crate) const fn patience(rounds: u32) -> u32 {
    if super::HAS_THREADS { rounds } else { 0 }
}

/// A lock for sections of a few nanoseconds. It takes one atomic step where `Mutex` takes two, and
/// under contention its holders take turns in bursts.
#[derive(Default)]
pub(crate) struct BriefLock<T>(spin::mutex::SpinMutex<T>);

pub(crate) type BriefGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

impl<T> BriefLock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> BriefGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    #[inline(never)]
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
struct Pause(u32);

impl Pause {
    fn wait(&mut self) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            ..=4 => (0..4 << self.0).for_each(|_| spin_loop()),
            5..=100 => thread::yield_now(),
            // Yielding never lets a thread of lower priority run.
            _ => thread::sleep(std::time::Duration::from_micros(50)),
        }
    }
}
