//! The one place where a delivery ends: it is counted, reported and, if it failed, kept.

use std::sync::Arc;
use std::time::Duration;

use tracing::subscriber::NoSubscriber;

use super::{Cause, Count, DeadLetter, ErrorHook, Shared, Subscriber, Tracker, Undelivered};
use crate::runtime::time::Instant;
use crate::runtime::{console, unwind};

/// How a delivery ended.
#[derive(Clone)]
pub(crate) enum Ending {
    Delivered,
    /// Delivered, and the handlers after it on this queue skip the event.
    Consumed,
    /// Turned down by a filter.
    Skipped,
    /// Lost with its subscription or its worker.
    Aborted,
    Failed {
        /// The events of a batch share it.
        error: Arc<anyhow::Error>,
        attempts: u32,
    },
}

impl Ending {
    /// A failure before the handler was called, which counts as its one attempt.
    pub(crate) fn refused(error: anyhow::Error) -> Self {
        let error = Arc::new(error);
        Self::Failed { error, attempts: 1 }
    }
}

/// A subscriber's failures are logged one by one up to this many in each `LOG_PERIOD`.
const LOGGED_FAILURES: u64 = 10;
const LOG_PERIOD: Duration = Duration::from_secs(10);

/// Keeps a flood of failures from flooding the log.
pub(super) struct FailureLog {
    period_began: Instant,
    in_period: u64,
    unlogged: u64,
}

impl Subscriber {
    /// Ends one delivery. `keep` makes the event of its dead letter, if it needs one.
    #[inline]
    pub(crate) fn end<U: Undelivered>(
        &self,
        ending: Ending,
        tracker: Option<&Tracker>,
        keep: impl FnOnce() -> U,
    ) {
        let count = match ending {
            Ending::Delivered | Ending::Consumed => Count::Delivered,
            Ending::Skipped => Count::Skipped,
            Ending::Aborted => {
                tracker.inspect(|tracker| tracker.lost(self));
                Count::Dropped
            }
            Ending::Failed { error, attempts } => {
                return self.end_in_failure(error, attempts, tracker, keep);
            }
        };
        self.count(count, 1);
        if let Some(tracker) = tracker {
            tracker.ended_as(self.id, count);
        }
    }

    #[cold]
    fn end_in_failure<U: Undelivered>(
        &self,
        mut error: Arc<anyhow::Error>,
        attempts: u32,
        tracker: Option<&Tracker>,
        keep: impl FnOnce() -> U,
    ) {
        // A responder's error goes to its caller, and makes a dead letter only if that has gone.
        if let Some(tracker) = tracker {
            error = match Arc::try_unwrap(error).map(|error| tracker.fail(self.id, error)) {
                Ok(Some(unwanted)) => Arc::new(unwanted),
                Err(shared) => shared,
                Ok(None) => {
                    self.count(Count::Failed, 1);
                    return tracker.ended(self.id, |_| {});
                }
            };
        }
        let letter = DeadLetter::new(self.id, self.name.clone(), keep(), error, attempts);
        self.report(None, &letter);
        if let Some(tracker) = tracker {
            tracker.ended(self.id, |report| report.failures.push(letter.clone()));
        }
        self.shared.discard([letter]);
    }

    /// Ends a delivery as a failure, for a subscriber that has a hook of its `own`.
    pub(crate) fn fail_with(
        &self,
        own: Option<&ErrorHook>,
        event: impl Undelivered,
        error: impl Into<Arc<anyhow::Error>>,
        attempts: u32,
    ) {
        let letter = DeadLetter::new(self.id, self.name.clone(), event, error.into(), attempts);
        self.report(own, &letter);
        self.shared.discard([letter]);
    }

    /// Keeps the letter, counts it, logs it and calls the hooks.
    fn report(&self, own: Option<&ErrorHook>, letter: &DeadLetter) {
        let evicted = self.shared.dead_letters.push(letter.clone());
        self.count(Count::Failed, 1);
        self.shared.inside(|| {
            unwind::contain("logging a failure", || self.log(letter, own.is_some()));
        });
        self.call_hooks(own, letter);
        self.shared.discard(evicted);
    }

    /// Tells the hooks of trouble that is no failed delivery. It is neither counted nor kept.
    pub(crate) fn notify(
        &self,
        own: Option<&ErrorHook>,
        event: impl Undelivered,
        error: anyhow::Error,
    ) {
        let letter = DeadLetter::new(self.id, self.name.clone(), event, error.into(), 0);
        self.call_hooks(own, &letter);
        self.shared.discard([letter]);
    }

    fn call_hooks(&self, own: Option<&ErrorHook>, letter: &DeadLetter) {
        let thread = self.shared.thread();
        if !thread.cause().has(Cause::ERROR_HOOK) {
            let common = self.shared.on_error.lock().clone();
            for hook in own.into_iter().chain(common.as_deref()) {
                thread.because(Cause::ERROR_HOOK, || {
                    unwind::contain("the error hook", || hook(letter));
                });
            }
        }
    }

    fn log(&self, letter: &DeadLetter, has_own_hook: bool) {
        let (subscriber, now) = (&self.name, Instant::now());
        let mut held = self.failure_log.lock();
        let is_first = held.is_none();
        let log = held.get_or_insert_with(|| {
            Box::new(FailureLog {
                period_began: now,
                in_period: 0,
                unlogged: 0,
            })
        });
        if now - log.period_began >= LOG_PERIOD {
            (log.period_began, log.in_period) = (now, 0);
        }
        log.in_period += 1;
        log.unlogged += 1;
        // Past the first few, only the 100th, the 1,000th and so on.
        if log.in_period > LOGGED_FAILURES && 10u64.pow(log.in_period.ilog10()) != log.in_period {
            return;
        }
        let unlogged = Some(std::mem::take(&mut log.unlogged) - 1).filter(|&count| count > 0);
        drop(held);
        // In debug form, so that a line break in a name or an error cannot forge a line.
        let (event, error) = (letter.event().event_name(), format!("{:#}", letter.error()));
        let attempts = letter.attempts();
        tracing::error!(target: "typebus", ?subscriber, ?event, attempts, ?error, unlogged, "a delivery failed");
        if is_first && !has_own_hook {
            self.shared.tell_developer(format_args!(
                "the handler {subscriber:?} failed on {event:?}: {error:?}\n  \
                It returned an error or panicked, and the event is now a dead letter. \
                Its later failures are not printed."
            ));
        }
    }

    /// Logs how many of an ended subscriber's failures have had no line.
    pub(super) fn log_last_failures(&self) {
        let log = self.failure_log.lock().take();
        if let Some(unlogged @ 1..) = log.map(|log| log.unlogged) {
            let subscriber = &self.name;
            unwind::contain("logging a failure", || {
                tracing::error!(target: "typebus", ?subscriber, unlogged, "more deliveries failed");
            });
        }
    }
}

impl Shared {
    /// In a debug build, writes `trouble` to stderr if nothing else would show it.
    pub(crate) fn tell_developer(&self, trouble: std::fmt::Arguments<'_>) {
        let is_unseen = || {
            let has_hook = self.on_error.lock().is_some();
            !has_hook
                && tracing::dispatcher::get_default(|collector| collector.is::<NoSubscriber>())
        };
        if cfg!(debug_assertions) && is_unseen() {
            unwind::contain("writing to stderr", || {
                console::print(&format!(
                    "typebus: {trouble}\n  Only debug builds print this. To silence it, set \
                    `on_error` or install a `tracing` collector."
                ));
            });
        }
    }
}
