//! Flush and shutdown.
//!
//! A flush goes in rounds. Each notes where every topic ends and waits for every subscription to get
//! there. If a handler published meanwhile, or a group changed, another round follows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::catalog::Catalog;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::sync::{Mutex, thread};
use crate::runtime::wait::{self, Hold, Listener};
use crate::store::{Result, TopicError};
use crate::topic::consume::control::{EndOffsets, FlushRequest, total_backlog};
use crate::worker::{Control, Deputy, Phase, WaitError};

/// After this long, silence is the store's fault rather than a short timeout's.
const UNANSWERED: Duration = Duration::from_secs(1);

impl Catalog {
    /// Whether blocking this thread could keep a handler from finishing.
    pub(crate) fn would_deadlock(&self) -> bool {
        self.state.in_handler() || self.state.needs_current_thread()
    }

    pub(crate) async fn flush(&self, deadline: Option<Instant>) -> Result<()> {
        let lost = &self.state.lost_commits;
        lost.report(self.flush_noting(deadline, &mut None)).await
    }

    /// Leaves in `ends` the last that the store reported.
    async fn flush_noting(
        &self,
        deadline: Option<Instant>,
        ends: &mut Option<Arc<EndOffsets>>,
    ) -> Result<()> {
        let start = Instant::now();
        if let Some(flushed) = wait::until(deadline, self.rounds(ends)).await {
            return flushed;
        }
        let waited = start.elapsed();
        let left = match ends.as_deref() {
            None if waited >= UNANSWERED => {
                let reason = format!("it did not say where its topics end within {waited:.1?}");
                return Err(TopicError::Unavailable { reason });
            }
            None => 0,
            known => total_backlog(&self.state.consumers(), known.filter(|_| self.is_remote())),
        };
        Err(WaitError::Timeout { left }.into())
    }

    async fn rounds(&self, noted: &mut Option<Arc<EndOffsets>>) -> Result<()> {
        let state = &self.state;
        let (done_at_first, mut total_at_first) = (state.follow_ups_done.load(SeqCst), None);
        // Under outside load handlers never stop publishing. A round for each topic then still
        // follows every chain of topics to its end.
        let mut busy_rounds = 0;
        loop {
            let done_before = state.follow_ups_done.load(SeqCst);
            if state.consumers().is_empty() {
                return Ok(());
            }
            let topics = self.entries();
            let count = topics.len();
            let ends = noted.insert(Arc::new(match self.is_remote() {
                true => offload(move || EndOffsets::of(&topics)).await?,
                false => EndOffsets::of(&topics)?,
            }));
            let grown = ends
                .total()
                .saturating_sub(*total_at_first.get_or_insert(ends.total()));
            let follow_ups = state.follow_ups_begun.load(SeqCst) - done_at_first;
            busy_rounds += usize::from(grown > follow_ups);

            let (hold, caught_up) = Hold::new();
            for control in state.consumers() {
                let (ends, _hold) = (Arc::downgrade(ends), hold.clone());
                control.request_flush(FlushRequest { ends, _hold });
            }
            drop(hold);
            caught_up.opened().await;
            if state.follow_ups_begun.load(SeqCst) == done_before || busy_rounds > count {
                return Ok(());
            }
        }
    }

    pub(crate) async fn shutdown(&self, deadline: Option<Instant>) -> Result<()> {
        let lost = &self.state.lost_commits;
        lost.report(self.drain_and_close(deadline)).await
    }

    async fn drain_and_close(&self, deadline: Option<Instant>) -> Result<()> {
        let state = &self.state;
        state.enter(Phase::Draining);
        let quiet = wait::until(deadline, self.appends_ended()).await;
        let mut ends = None;
        let flushed = self.flush_noting(deadline, &mut ends).await;

        state.enter(Phase::Closed);
        let consumers = state.consumers();
        for control in &consumers {
            control.subscriber.aborted.open();
            match self.is_remote() {
                // There is no time left to ask again.
                true => control.stop_at(ends.clone().unwrap_or_default()),
                false => control.cancel(),
            }
            control.discard();
        }
        let ended = wait::until(deadline, async {
            for control in &consumers {
                control.subscriber.released.opened().await;
            }
            state.threads.finished().await;
            state.threads.join();
        });
        let ended = ended.await.and(quiet).ok_or(WaitError::Timeout { left: 0 });
        state.shared.set_on_error(None);

        let deadline = deadline.unwrap_or_else(|| Instant::now() + state.timeout);
        let closed = match self.store.clone() {
            Some(store) => offload(move || store.close(deadline)).await,
            None => Ok(()),
        };
        closed.and(flushed).and(ended.map_err(TopicError::from))
    }

    /// Refuses to wait for a shutdown, which another thread sees through.
    pub(crate) fn delegate_shutdown(self: &Arc<Self>, timeout: Duration) -> TopicError {
        self.state.enter(Phase::Draining);
        if self.state.deputy.accepts(wait::deadline(timeout)) {
            self.shut_down_unattended(timeout, |_| ());
        }
        WaitError::WouldDeadlock.into()
    }

    pub(crate) fn shut_down_unattended(self: &Arc<Self>, timeout: Duration, then: fn(&Self)) {
        self.state.enter(Phase::Draining);
        let catalog = self.clone();
        let started = Deputy::start(move || {
            catalog.shut_down_and_log(timeout);
            then(&catalog);
        });
        if started.is_err() {
            self.state
                .consumers()
                .iter()
                .for_each(|control| control.cancel());
            then(self);
        }
    }

    /// No handle is left. A `Subscription` or a stuck handler may still hold a log, and must not
    /// keep the store from its next owner.
    pub(crate) fn release(&self) {
        self.store.iter().for_each(|store| store.release());
        self.leaving.store(false, SeqCst);
    }

    pub(crate) fn shut_down_and_log(&self, timeout: Duration) {
        if let Err(error) = wait::block_on(self.shutdown(wait::deadline(timeout))) {
            tracing::warn!(target: "typebus", error = ?error.to_string(), "the broker did not shut down cleanly");
        }
    }

    /// Ready once each topic has been seen with no append under way.
    async fn appends_ended(&self) {
        self.wait_for_appends_in_memory();
        for topic in self.entries() {
            loop {
                let changed = Listener::new(&self.state.changed);
                if topic.publishing.under_way.load(SeqCst) == 0 {
                    break;
                }
                changed.await;
            }
        }
    }
}

/// Runs a call that may block on a thread that can be given up on.
async fn offload<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (slot, (hold, done)) = (Arc::new(Mutex::new(None)), Hold::new());
    let filled = slot.clone();
    let work = move || {
        let (_hold, result) = (hold, call());
        *filled.lock() = Some(result);
    };
    let thread = thread::Builder::new().name("typebus store".into());
    thread.spawn(work).map_err(TopicError::other)?;
    done.opened().await;
    let result = slot.lock().take();
    result.unwrap_or_else(|| Err(TopicError::other("a call to the store panicked")))
}
