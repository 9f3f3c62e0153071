use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Count, DeadLetter, ErrorHook, Retry, Shared, SubscriptionStats, Undelivered};
use crate::event::Cause;
use crate::runtime::sync::next_id;
use crate::runtime::unwind;
use crate::runtime::wait::Latch;

/// How a subscriber is shown.
#[derive(Debug)]
pub(crate) struct Identity {
    /// The default is the place in the source.
    pub(crate) name: Option<String>,
    /// The event type, or the topic.
    pub(crate) hears: std::borrow::Cow<'static, str>,
    pub(crate) site: &'static Location<'static>,
}

/// One subscription's settings and record. It holds no user code, so anything may keep it.
pub(crate) struct Subscriber {
    pub(crate) id: u64,
    pub(crate) name: Arc<str>,
    pub(crate) hears: std::borrow::Cow<'static, str>,
    pub(crate) site: &'static Location<'static>,
    pub(crate) retry: Retry,
    pub(crate) shared: Arc<Shared>,
    /// Opens when its backlog is to be discarded. That also ends a backoff or an async call.
    pub(crate) aborted: Latch,
    /// Opens when its handler has been dropped.
    pub(crate) released: Latch,
    counts: [AtomicU64; Count::PER_SUBSCRIBER],
    #[cfg(feature = "metrics")]
    pub(super) recorded: crate::runtime::sync::Mutex<Option<SubscriptionStats>>,
}

impl Subscriber {
    pub(crate) fn new(shared: &Arc<Shared>, identity: Identity, retry: Retry) -> Arc<Self> {
        let Identity { name, hears, site } = identity;
        let name = name.unwrap_or_else(|| format!("{}:{}", site.file(), site.line()));
        Arc::new(Self {
            id: next_id(),
            name: name.into(),
            hears,
            site,
            retry,
            shared: shared.clone(),
            aborted: Latch::default(),
            released: Latch::default(),
            counts: Default::default(),
            #[cfg(feature = "metrics")]
            recorded: Default::default(),
        })
    }

    /// Counts for this subscriber and for its shared.
    pub(crate) fn count(&self, count: Count, amount: u64) {
        if let Some(own) = self.counts.get(count as usize) {
            own.fetch_add(amount, Relaxed);
        }
        self.shared.thread().add(count, amount);
    }

    pub(crate) fn stats(&self, queued: u64) -> SubscriptionStats {
        let [failed, dropped, skipped, retried] =
            self.counts.each_ref().map(|count| count.load(Relaxed));
        SubscriptionStats {
            queued,
            failed,
            dropped,
            skipped,
            retried,
        }
    }

    /// Ends a delivery as a failure: a dead letter, a log line and a call of the hook.
    pub(crate) fn fail(&self, event: impl Undelivered, error: anyhow::Error, attempts: u32) {
        self.fail_with(None, event, error, attempts);
    }

    /// As `fail`, for a subscriber that has a hook of its `own`, which is called first.
    pub(crate) fn fail_with(
        &self,
        own: Option<&ErrorHook>,
        event: impl Undelivered,
        error: anyhow::Error,
        attempts: u32,
    ) {
        let letter = DeadLetter::new(self.id, self.name.clone(), event, error, attempts);
        let evicted = self.shared.dead_letters.push(letter.clone());
        self.count(Count::Failed, 1);
        self.shared.inside(|| {
            unwind::contain("logging a failure", || {
                // Debug form, so that a line break in a name or an error cannot forge a line.
                tracing::error!(
                    target: "typebus",
                    subscriber = ?self.name,
                    event = ?letter.event().event_name(),
                    attempts,
                    error = ?format!("{:#}", letter.error()),
                    "a delivery failed",
                );
            });
        });
        let local = self.shared.thread();
        if !local.cause().has(Cause::ERROR_HOOK) {
            for hook in own
                .into_iter()
                .chain(self.shared.on_error.load_full().as_deref())
            {
                local.because(Cause::ERROR_HOOK, || {
                    unwind::contain("the error hook", || hook(&letter))
                });
            }
        }
        self.shared.discard(evicted.into_iter().chain([letter]));
    }

    /// Call once, after the handler has been dropped.
    pub(crate) fn release(&self) {
        self.shared
            .discard(self.shared.dead_letters.retire(self.id));
        #[cfg(feature = "metrics")]
        self.record_last_metrics();
        self.released.open();
    }
}
