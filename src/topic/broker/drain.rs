//! Flush, shutdown and stop.

use std::sync::Arc;
use std::time::Duration;

use super::catalog::Catalog;
use super::unfinished::{Fails, GroupId};
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::time::Instant;
use crate::runtime::wait::{self, Listener};
use crate::store::{Result, TopicError};
use crate::topic::consume::control::{EndOffsets, total_backlog};
use crate::topic::offload;
use crate::worker::{BackgroundShutdown, Control, Phase, WaitError};

/// After this long, silence is the store's fault rather than a short timeout's.
const UNANSWERED: Duration = Duration::from_secs(1);

impl Catalog {
    /// Whether blocking this thread could keep a handler from finishing.
    pub(crate) fn would_deadlock(&self) -> bool {
        self.state.in_handler() || self.state.needs_current_thread()
    }

    pub(crate) async fn flush(&self, deadline: Option<Instant>, blocks: bool) -> Result<()> {
        let _waiting = self.state.wait_for_feeds(blocks);
        let mut ends = None;
        let work = self.flush_noting(deadline, &mut ends);
        let unfinished = &self.state.unfinished;
        unfinished
            .report(Fails::Flush, work, || self.running_groups())
            .await
    }

    fn running_groups(&self) -> Vec<GroupId> {
        let consumers = self.state.consumers();
        let running = consumers.iter().filter(|control| !control.is_cancelled());
        running.filter_map(|control| control.group_id()).collect()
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

    pub(crate) async fn shutdown(&self, deadline: Option<Instant>, blocks: bool) -> Result<()> {
        let _waiting = self.state.wait_for_feeds(blocks);
        let (work, unfinished) = (self.drain_and_close(deadline), &self.state.unfinished);
        unfinished
            .report(Fails::FlushAndShutdown, work, Vec::new)
            .await
    }

    /// Waits for the subscriptions that have been told to stop, and for any that they start.
    async fn stopped(&self, deadline: Option<Instant>) -> Result<()> {
        let ended = wait::until(deadline, async {
            loop {
                let mut consumers = self.state.consumers();
                consumers.retain(|control| !control.subscriber.released.is_open());
                if consumers.is_empty() {
                    break;
                }
                for control in consumers {
                    control.subscriber.released.opened().await;
                }
            }
        });
        ended.await.ok_or_else(|| {
            let left = self.state.consumers().len() as u64;
            WaitError::Timeout { left }.into()
        })
    }

    async fn drain_and_close(&self, deadline: Option<Instant>) -> Result<()> {
        let state = &self.state;
        state.enter(Phase::Draining);
        let quiet = wait::until(deadline, self.appends_ended()).await;
        let mut ends = None;
        let flushed = match state.is_stopping() {
            true => self.stopped(deadline).await,
            false => self.flush_noting(deadline, &mut ends).await,
        };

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
            state.threads.join(None).await;
        });
        let ended = ended.await.and(quiet).ok_or(WaitError::Timeout { left: 0 });
        state.shared.set_on_error(None);

        let deadline = deadline.unwrap_or_else(|| Instant::now() + state.timeout);
        let closed = match self.store.clone() {
            Some(store) => {
                async { offload::on_new_thread(move || store.close(deadline))?.await }.await
            }
            None => Ok(()),
        };
        closed.and(flushed).and(ended.map_err(TopicError::from))
    }

    /// Refuses to wait for a shutdown, which another thread sees through.
    pub(crate) fn delegate_shutdown(self: &Arc<Self>, timeout: Duration) -> TopicError {
        self.state.enter(Phase::Draining);
        if self
            .state
            .background_shutdown
            .claim(wait::deadline(timeout))
        {
            self.shut_down_unattended(timeout, |_| ());
        }
        WaitError::WouldDeadlock.into()
    }

    pub(crate) fn shut_down_unattended(self: &Arc<Self>, timeout: Duration, then: fn(&Self)) {
        self.state.enter(Phase::Draining);
        let catalog = self.clone();
        let started = BackgroundShutdown::start(async move {
            catalog.shut_down_and_log(timeout).await;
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

    /// Its caller blocks on it.
    pub(crate) async fn shut_down_and_log(&self, timeout: Duration) {
        if let Err(error) = self.shutdown(wait::deadline(timeout), true).await {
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
