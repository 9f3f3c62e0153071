//! Shuttle's locks, atomics and threads, whose every step its scheduler may interrupt.

use std::sync::OnceLock;

pub(crate) use shuttle::hint::spin_loop;
pub(crate) use shuttle::{sync as imp, thread_local};

pub(crate) mod atomic {
    use std::ops::{Deref, DerefMut};

    pub(crate) use shuttle::sync::atomic::*;

    /// Shuttle interrupts only before a step, so it would miss a flag that is raised before its data
    /// is written. This one may be interrupted after a store too.
    #[derive(Debug, Default)]
    pub(crate) struct AtomicBool(shuttle::sync::atomic::AtomicBool);

    impl AtomicBool {
        pub(crate) const fn new(value: bool) -> Self {
            Self(shuttle::sync::atomic::AtomicBool::new(value))
        }

        pub(crate) fn store(&self, value: bool, order: Ordering) {
            self.0.store(value, order);
            super::thread::sleep(std::time::Duration::ZERO);
        }
    }

    impl Deref for AtomicBool {
        type Target = shuttle::sync::atomic::AtomicBool;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    impl DerefMut for AtomicBool {
        fn deref_mut(&mut self) -> &mut Self::Target {
            &mut self.0
        }
    }
}

pub(crate) mod thread {
    pub(crate) use shuttle::thread::*;

    /// Shuttle cannot tell, so the handle is kept until it is joined.
    pub(crate) fn is_finished(_: &JoinHandle<()>) -> bool {
        false
    }
}

/// Lets another thread run here, beside a step on raw memory that shuttle cannot see.
pub(crate) fn preemption_point() {
    thread::sleep(std::time::Duration::ZERO);
}

/// Looking again only makes schedules longer, and hides the way to sleep.
pub(crate) const fn patience(_: u32) -> u32 {
    0
}

pub(crate) type BriefLock<T> = super::Mutex<T>;
pub(crate) type BriefGuard<'a, T> = imp::MutexGuard<'a, T>;

/// A value for each of a model's threads, which all run on one real thread.
pub(crate) struct ThreadLocal<T>([OnceLock<Box<T>>; MAX_THREADS]);

const MAX_THREADS: usize = 16;

impl<T: Default> ThreadLocal<T> {
    pub(crate) fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    pub(crate) fn get_or_default(&self) -> &T {
        self.0[usize::from(thread::current().id())].get_or_init(Box::default)
    }

    pub(crate) fn peek(&self) -> Option<&T> {
        Some(self.get_or_default())
    }

    pub(crate) fn iter_live(&self) -> impl Iterator<Item = &T> {
        self.iter()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(|slot| Some(&**slot.get()?))
    }
}
