use std::borrow::Cow;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::ending::FailureLog;
use super::{Count, Retry, Shared, SubscriptionStats};
use crate::runtime::sync::{Mutex, next_id};
use crate::runtime::wait::Latch;

/// How a subscriber is shown.
#[derive(Debug)]
pub(crate) struct Identity {
    /// The default is the place in the source.
    pub(crate) name: Option<String>,
    /// The event type, or the topic.
    pub(crate) hears: Cow<'static, str>,
    pub(crate) site: &'static Location<'static>,
}

/// One subscription's settings and counts. Once released it holds no user code, so anything may keep it.
pub(crate) struct Subscriber {
    pub(crate) id: u64,
    pub(crate) name: Arc<str>,
    pub(crate) hears: Cow<'static, str>,
    pub(crate) site: &'static Location<'static>,
    pub(crate) shared: Arc<Shared>,
    /// Opens when its backlog is to be discarded. That also ends a backoff or an async call.
    pub(crate) aborted: Latch,
    /// Opens when its handler has been dropped.
    pub(crate) released: Latch,
    /// Unfinished events that name it as a recipient. Its queues count the others.
    pub(crate) addressed: AtomicU64,
    /// `None` for a single attempt with no timeout, which keeps an idle subscriber small.
    retry: Option<Box<Retry>>,
    counts: [AtomicU64; Count::PER_SUBSCRIBER],
    pub(super) failure_log: Mutex<Option<Box<FailureLog>>>,
    #[cfg(feature = "metrics")]
    pub(super) recorded: Mutex<Option<Box<SubscriptionStats>>>,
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
            shared: shared.clone(),
            aborted: Latch::default(),
            released: Latch::default(),
            addressed: AtomicU64::new(0),
            retry: (retry.attempts > 1 || retry.timeout.is_some()).then(|| Box::new(retry)),
            counts: Default::default(),
            failure_log: Mutex::default(),
            #[cfg(feature = "metrics")]
            recorded: Mutex::default(),
        })
    }

    pub(super) fn retry(&self) -> &Retry {
        static ONCE: Retry = Retry::new(1);
        self.retry.as_deref().unwrap_or(&ONCE)
    }

    /// Counts for this subscriber, and for its bus or broker.
    #[inline]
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

    /// Call once, after the handler has been dropped.
    pub(crate) fn release(&self) {
        let retry_if = self.retry.as_ref().and_then(|retry| retry.take_retry_if());
        self.shared.discard(retry_if);
        self.shared
            .discard(self.shared.dead_letters.retire(self.id));
        self.log_last_failures();
        #[cfg(feature = "metrics")]
        self.record_last_metrics();
        self.released.open();
    }
}
