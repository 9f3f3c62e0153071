//! What all the subscribers of one bus or broker share.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
// Each of these has one writer and orders nothing, so a model checker has nothing to find in them.
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::{Activity, BusStats, Cause, Count, DeadLetter, DeadLetterQueue, HandlerSpans, Tally};
use crate::runtime::lease::Threads;
use crate::runtime::sync::Mutex;
use crate::runtime::unwind;

pub(crate) type ErrorHook = Box<dyn Fn(&DeadLetter) + Send + Sync>;

pub(crate) struct Shared {
    pub(crate) id: u64,
    /// The `bus` label of metrics and logs.
    pub(crate) name: String,
    pub(crate) spans: HandlerSpans,
    pub(crate) dead_letters: DeadLetterQueue,
    pub(super) on_error: Mutex<Option<Arc<ErrorHook>>>,
    pub(crate) threads: Arc<Threads<ThreadState>>,
    #[cfg(feature = "metrics")]
    pub(super) recorded: Mutex<BusStats>,
}

impl Shared {
    pub(crate) fn new(
        name: String,
        dead_letter_limit: usize,
        spans: HandlerSpans,
        on_error: Option<ErrorHook>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: crate::runtime::sync::next_id(),
            name,
            spans,
            dead_letters: DeadLetterQueue::new(dead_letter_limit),
            on_error: Mutex::new(on_error.map(Arc::new)),
            threads: Threads::new(),
            #[cfg(feature = "metrics")]
            recorded: Default::default(),
        })
    }

    /// This thread's counters and context. Never keep it across an `await`.
    #[inline(always)]
    pub(crate) fn thread(&self) -> &ThreadState {
        self.threads.current().state()
    }

    /// Runs user code as the bus's or broker's own: it may publish during shutdown, and must not wait for it.
    pub(crate) fn inside<R>(&self, user_code: impl FnOnce() -> R) -> R {
        self.thread().inside(user_code)
    }

    /// Drops values whose destructors are user code. Their iterator must not panic.
    pub(crate) fn discard<T>(&self, values: impl IntoIterator<Item = T>) {
        let mut values = values.into_iter();
        self.drop_each(&mut || values.next().is_some());
    }

    /// The part of `discard` that is compiled once. `drop_next` returns false when nothing was left.
    #[inline(never)]
    fn drop_each(&self, drop_next: &mut dyn FnMut() -> bool) {
        self.inside(|| {
            let mut goes_on = true;
            while goes_on {
                unwind::contain("a destructor", || goes_on = drop_next());
            }
        });
    }

    /// Awaits `work` as `inside` runs code, with a context that follows it from thread to thread.
    /// It starts with no cause and no epoch, and what it sets ends with it.
    pub(crate) fn run<F: Future>(&self, mut work: Pin<&mut F>) -> impl Future<Output = F::Output> {
        let mut saved = Context::INSIDE;
        poll_fn(move |cx| {
            let entered = self.thread().enter(saved);
            let poll = work.as_mut().poll(cx);
            saved = entered.thread.context();
            poll
        })
    }

    /// Lets go of what may hold a handle to the bus or broker.
    pub(crate) fn clear(&self) {
        self.discard(self.dead_letters.drain());
        self.set_on_error(None);
    }

    pub(crate) fn set_on_error(&self, hook: Option<ErrorHook>) {
        let old = std::mem::replace(&mut *self.on_error.lock(), hook.map(Arc::new));
        self.discard(old);
    }

    pub(crate) fn stats(&self) -> BusStats {
        let sum = |count| self.total(count);
        let ends = [
            Count::Delivered,
            Count::Failed,
            Count::Dropped,
            Count::Skipped,
        ]
        .map(sum);
        let accepted = sum(Count::Accepted);
        let [delivered, failed, dropped, skipped] = ends;
        BusStats {
            published: sum(Count::Published),
            dead_events: sum(Count::DeadEvents),
            retried: sum(Count::Retried),
            // A worker may count a delivery a moment before its publisher does.
            queued: accepted.saturating_sub(ends.iter().sum()),
            accepted,
            delivered,
            failed,
            dropped,
            skipped,
        }
    }

    #[inline(never)]
    fn total(&self, count: Count) -> u64 {
        let each = self
            .threads
            .states()
            .map(|thread| thread.tally(count).get());
        each.sum()
    }

    /// The inline calls under way, as subscriber and running time.
    pub(crate) fn inline_calls(&self) -> impl Iterator<Item = (u64, Duration)> {
        self.threads
            .states()
            .filter_map(|thread| thread.activity.current())
    }
}

pub(crate) const INLINE: u8 = 0x80;

/// One thread's counters and context. Only that thread writes, so no write is an atomic addition.
#[derive(Default)]
pub(crate) struct ThreadState {
    counts: [Tally; Count::ALL],
    pub(crate) activity: Activity,
    /// Inline publishes nested in the current one.
    pub(crate) cascade: AtomicU64,
    /// Requests to inline responders that are nested on its stack.
    pub(crate) request_depth: AtomicU8,
    /// Set while it finishes inline handlers for a future that was dropped, and so cannot wait.
    pub(crate) hurried: AtomicBool,
    inside: AtomicBool,
    /// The `Cause`, and `INLINE`. They share a word so that the fast path tests both at once.
    flags: AtomicU8,
    epoch: AtomicU64,
}

/// What a handler's follow-up events inherit.
#[derive(Clone, Copy)]
struct Context {
    inside: bool,
    cause: Cause,
    epoch: u64,
}

impl Context {
    const INSIDE: Self = Self {
        inside: true,
        cause: Cause::NONE,
        epoch: 0,
    };
}

/// Restores the context that it replaced.
struct Entered<'a> {
    thread: &'a ThreadState,
    outer: Context,
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.thread.set_context(self.outer);
    }
}

impl ThreadState {
    #[inline(always)]
    pub(crate) fn add(&self, count: Count, amount: u64) {
        self.tally(count).add(amount);
    }

    #[inline(always)]
    pub(crate) fn count_publish(&self, deliveries: usize) {
        self.add(Count::Published, 1);
        self.add(Count::Accepted, deliveries as u64);
    }

    #[inline(always)]
    fn tally(&self, count: Count) -> &Tally {
        &self.counts[count as usize]
    }

    /// Whether the thread is in a handler, a hook or a destructor that this bus or broker runs.
    pub(crate) fn is_inside(&self) -> bool {
        self.inside.load(Relaxed) || self.is_inline()
    }

    /// Its `Cause`, and `INLINE`.
    #[inline(always)]
    pub(crate) fn flags(&self) -> u8 {
        self.flags.load(Relaxed)
    }

    /// `Activity::begin`, for the thread's own.
    #[inline(always)]
    pub(crate) fn begin(&self) {
        if !self.activity.skip_clock() {
            self.read_clock();
        }
    }

    #[cold]
    #[inline(never)]
    fn read_clock(&self) {
        self.activity.read_clock();
    }

    /// Whether the thread is running the handlers of an inline publish.
    #[inline(always)]
    pub(crate) fn is_inline(&self) -> bool {
        self.flags.load(Relaxed) & INLINE != 0
    }

    #[inline(always)]
    pub(crate) fn set_inline(&self, is_inline: bool) {
        let flags = self.flags.load(Relaxed);
        self.flags.store(
            if is_inline {
                flags | INLINE
            } else {
                flags & !INLINE
            },
            Relaxed,
        );
    }

    pub(super) fn is_hurried(&self) -> bool {
        self.hurried.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn cause(&self) -> Cause {
        Cause(self.flags.load(Relaxed) & !INLINE)
    }

    #[inline]
    pub(crate) fn set_cause(&self, cause: Cause) {
        self.flags
            .store(self.flags.load(Relaxed) & INLINE | cause.0, Relaxed);
    }

    /// The flush epoch of the event being handled, or 0.
    #[inline(always)]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set_epoch(&self, epoch: u64) {
        self.epoch.store(epoch, Relaxed);
    }

    /// See `Shared::inside`.
    #[inline]
    pub(crate) fn inside<R>(&self, user_code: impl FnOnce() -> R) -> R {
        self.because(Cause::NONE, user_code)
    }

    /// Runs `user_code` inside, with `cause` added. Changes to the context end with it.
    pub(crate) fn because<R>(&self, cause: Cause, user_code: impl FnOnce() -> R) -> R {
        let cause = self.cause().and(cause);
        let _entered = self.enter(Context {
            inside: true,
            cause,
            epoch: self.epoch(),
        });
        user_code()
    }

    #[inline]
    fn context(&self) -> Context {
        Context {
            inside: self.inside.load(Relaxed),
            cause: self.cause(),
            epoch: self.epoch(),
        }
    }

    #[inline]
    fn set_context(&self, context: Context) {
        self.inside.store(context.inside, Relaxed);
        self.set_cause(context.cause);
        self.set_epoch(context.epoch);
    }

    #[inline]
    fn enter(&self, context: Context) -> Entered<'_> {
        let outer = self.context();
        self.set_context(context);
        Entered {
            thread: self,
            outer,
        }
    }
}
