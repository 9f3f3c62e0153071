//! Waiting for work to finish: flush, and the steps of a shutdown.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use super::core::Core;
use crate::queue::Queues;
use crate::runtime::time::Instant;
use crate::runtime::wait::{self, graph};
use crate::worker::{BackgroundShutdown, Phase, WaitError};

impl Core {
    /// Refuses a wait that would deadlock: in a handler, or blocking a thread that the workers need.
    fn may_wait(&self, blocks: bool) -> Result<(), WaitError> {
        let needed = || {
            self.awaited_groups()
                .any(|queues| queues[0].needs_current_thread())
        };
        match self.shared.thread().is_inside() || (blocks && needed()) {
            true => Err(WaitError::WouldDeadlock),
            false => Ok(()),
        }
    }

    /// The queues that a flush and a shutdown wait for, a group at a time.
    fn awaited_groups(&self) -> impl Iterator<Item = Queues> {
        let groups = self.registry.groups().into_iter();
        groups.filter(|queues| queues[0].is_awaited())
    }

    /// Ready when all that is published by now, and what follows from it, is finished with.
    pub(crate) async fn flushed(&self) {
        let epoch = self.epochs.advance(&self.shared.threads);
        for queues in self.awaited_groups() {
            queues.iter().for_each(|queue| queue.ops().mark(&epoch));
        }
        let id = epoch.id;
        drop(epoch);
        self.epochs.past(id).await;
    }

    /// Waits for `work`, which the workers do. The wait is recorded, so that a handler that is
    /// blocked on the caller's receiver or inbox uses the headroom.
    async fn wait_for(
        &self,
        work: impl Future,
        deadline: Option<Instant>,
        blocks: bool,
    ) -> Option<Result<(), WaitError>> {
        let _waiting = graph::wait_for_work(blocks, || {
            self.registry
                .statuses()
                .iter()
                .map(|status| status.actor)
                .collect()
        });
        let had_missed = self.missed_deadline.get().is_some();
        wait::until(deadline, work).await?;
        // If another caller's deadline has dropped the work meanwhile, it was not done.
        Some(
            self.missed_deadline
                .get()
                .filter(|_| !had_missed)
                .map_or(Ok(()), |&missed| Err(missed)),
        )
    }

    pub(super) async fn flush(&self, timeout: Duration, blocks: bool) -> Result<(), WaitError> {
        self.may_wait(blocks)?;
        let flushed = self
            .wait_for(self.flushed(), wait::deadline(timeout), blocks)
            .await;
        flushed.unwrap_or_else(|| Err(self.timed_out()))
    }

    fn timed_out(&self) -> WaitError {
        // Receivers and inboxes are not waited for. An inbox's shard counts by its handler lists.
        let mut unread = 0;
        for entry in self.registry.entries() {
            unread += if entry.is_awaited {
                0
            } else {
                entry.own_backlog()
            };
        }
        for queues in self.registry.groups() {
            if !queues[0].is_awaited() {
                let lists = queues[0].ops().unfinished_by_list();
                unread += lists
                    .iter()
                    .map(|(list, events)| list.len() as u64 * events)
                    .sum::<u64>();
            }
        }
        WaitError::Timeout {
            left: self.shared.stats().queued.saturating_sub(unread),
        }
    }

    pub(super) async fn shutdown(
        self: &Arc<Self>,
        timeout: Duration,
        blocks: bool,
    ) -> Result<(), WaitError> {
        let deadline = wait::deadline(timeout);
        self.begin_shutdown();
        if let Err(refused) = self.may_wait(blocks) {
            if self.background_shutdown.claim(deadline) {
                self.drain_in_background(deadline, |_| {});
            }
            return Err(refused);
        }
        self.drain_or_abort(deadline, blocks).await?;
        if blocks {
            self.threads.join(deadline).await;
        }
        Ok(())
    }

    pub(super) fn on_last_handle_dropped(self: &Arc<Self>) {
        // The dead queues and the hook may hold handles of this bus, which would keep it for ever.
        let clear = |core: &Self| {
            core.shared.discard(core.dead_events.take());
            core.shared.clear();
        };
        let timeout = self.config.shutdown_timeout;
        if self.may_wait(true).is_err() {
            self.begin_shutdown();
            return self.drain_in_background(wait::deadline(timeout), clear);
        }
        let _logged = wait::block_on(self.shutdown(timeout, true));
        clear(self);
    }

    fn begin_shutdown(&self) {
        self.shared.dead_letters.stop_pooling();
        self.registry.advance_to(Phase::Draining);
        let entries = self.registry.entries();
        let receivers = entries
            .iter()
            .filter(|entry| !entry.is_awaited && !entry.is_on_shards());
        for queues in receivers
            .filter_map(|entry| entry.queues.clone())
            .chain(self.registry.groups())
        {
            queues.iter().for_each(|queue| queue.interrupt_waiters());
        }
    }

    async fn drain_or_abort(
        &self,
        deadline: Option<Instant>,
        blocks: bool,
    ) -> Result<(), WaitError> {
        self.wait_for(self.drain(), deadline, blocks)
            .await
            .unwrap_or_else(|| Err(self.abort_at_deadline()))
    }

    /// For a caller that cannot wait. If there is nothing to wait for, it drains here.
    fn drain_in_background(self: &Arc<Self>, deadline: Option<Instant>, then: fn(&Self)) {
        if pin!(self.drain())
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_ready()
        {
            return then(self);
        }
        let core = self.clone();
        let started = BackgroundShutdown::start(async move {
            let _logged = core.drain_or_abort(deadline, false).await;
            then(&core);
        });
        if started.is_err() {
            self.abort_at_deadline();
            then(self);
        }
    }

    /// Every step can be taken again, and by several callers at once.
    async fn drain(&self) {
        self.registry.outside_publishes_done.opened().await;
        self.flushed().await;
        self.close();
        self.registry.handlers_released.opened().await;
        self.threads.dismiss();
        self.threads.finished().await;
    }

    fn close(&self) {
        self.registry.advance_to(Phase::Closed);
        self.registry
            .entries()
            .iter()
            .for_each(|entry| self.registry.cancel(entry));
    }

    /// Gives up on the backlog. A receiver or an inbox keeps its own.
    fn abort_at_deadline(&self) -> WaitError {
        let error = self.timed_out();
        self.missed_deadline.get_or_init(|| error);
        let mut handlers = self.registry.entries();
        handlers.retain(|entry| entry.is_awaited);
        handlers.iter().for_each(|entry| entry.stop_calls());
        self.close();
        handlers
            .iter()
            .for_each(|entry| self.registry.discard(entry));
        self.threads.dismiss();
        tracing::warn!(target: "typebus", %error, "shutdown missed its deadline, and dropped the backlog");
        error
    }
}
