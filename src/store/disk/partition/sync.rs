//! Group commit: one thread runs an fsync, and it covers everyone who wrote before it began.
//!
//! Fsyncs of a partition never overlap. The system reports a failure to only one caller, and a
//! second would take its own success for proof. For the same reason none follows a failure.

use std::time::{Duration, Instant};

use super::{Crowd, Partition, State};
use crate::runtime::sync::MutexGuard;
use crate::store::disk::error::At;
use crate::store::disk::index::STRIDE;
use crate::store::{Result, TopicError};

/// The longest that a publisher waits for company, however slow the device.
const MAX_GATHER: Duration = Duration::from_millis(5);

impl Partition {
    /// Makes everything written so far durable.
    pub(crate) fn sync(&self) -> Result<()> {
        let ticket = self.state.lock().changes;
        self.sync_to(ticket)
    }

    /// As `sync`, and leaves a checkpoint at the very end, so that opening has nothing to scan.
    pub(crate) fn close(&self) -> Result<()> {
        self.sync()?;
        let mut state = self.state.lock();
        while state.syncing {
            state = self.sync_ended.wait(state, None);
        }
        if state.failed.is_none() && state.checkpointed < state.synced {
            self.lead(state, 1)?;
        }
        Ok(())
    }

    /// Makes the files made and removed so far durably so.
    pub(super) fn sync_dir(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.dir_changed = true;
        let ticket = state.change();
        drop(state);
        self.sync_to(ticket)
    }

    /// Returns once the change with this `ticket` is durable.
    pub(super) fn sync_to(&self, ticket: u64) -> Result<()> {
        self.wait_or_lead(ticket, false)
    }

    /// As `sync_to`, for a publisher that holds no lock and so can wait for others to join it.
    pub(super) fn sync_in_company(&self, ticket: u64) -> Result<()> {
        self.wait_or_lead(ticket, true)
    }

    fn wait_or_lead(&self, ticket: u64, gathers: bool) -> Result<()> {
        let mut state = self.state.lock();
        let mut alarm = None;
        while state.synced_changes < ticket {
            if state.syncing {
                alarm = None;
            } else {
                // Others may be counting on our alarm.
                state
                    .check()
                    .inspect_err(|_| self.sync_ended.notify_all())?;
                let here = state.changes;
                let gathering = |crowd: &&mut Crowd| {
                    gathers && here < crowd.changes && Instant::now() < crowd.until
                };
                let Some(crowd) = state.crowd.as_mut().filter(gathering) else {
                    return self.lead(state, STRIDE);
                };
                if !std::mem::replace(&mut crowd.watched, true) {
                    alarm = Some(crowd.until);
                }
            }
            state = self.sync_ended.wait(state, alarm);
        }
        Ok(())
    }

    /// Runs one fsync. It moves the checkpoint too, if that would be `lag` bytes behind.
    fn lead(&self, mut state: MutexGuard<'_, State>, lag: u64) -> Result<()> {
        (state.syncing, state.crowd) = (true, None);
        let (segment, tip, changes) = (state.active.segment.clone(), state.written, state.changes);
        let (unsynced, dir_changed) = (changes > state.synced_changes, state.dir_changed);
        state.dir_changed = false;
        let is_behind = state.checkpointed == 0 || tip.len >= state.checkpointed + lag;
        let checkpoint = is_behind && tip.has_header();
        drop(state);

        let began = Instant::now();
        let synced = (|| {
            if unsynced {
                segment.log.get()?.sync().at("sync", segment.path())?;
            }
            if dir_changed {
                self.files.fs.sync_dir(&self.dir).at("sync", &self.dir)?;
            }
            // Without a checkpoint, opening only reads more.
            Ok(checkpoint && segment.index.write_checkpoint(tip.checkpoint()).is_ok())
        })();

        let mut state = self.state.lock();
        state.syncing = false;
        let outcome = match synced {
            Ok(checkpointed) => {
                let now = Instant::now();
                state.crowd = Some(Crowd {
                    changes: state.changes + (changes - state.synced_changes),
                    until: now + (now - began).min(MAX_GATHER),
                    watched: false,
                });
                (state.synced, state.synced_changes) = (tip.len, changes);
                if checkpointed {
                    state.checkpointed = tip.len;
                }
                if self.waits_for_sync {
                    self.show(&mut state, tip);
                }
                Ok(())
            }
            // No fsync failed: one could not be started, and may be later.
            Err(error @ TopicError::Unavailable { .. }) => {
                state.dir_changed |= dir_changed;
                Err(error)
            }
            Err(error) => Err(self.fail(&mut state, &error)),
        };
        drop(state);
        self.sync_ended.notify_all();
        outcome
    }

    /// Refuses all later writes, and returns the error that they will get.
    #[cold]
    pub(super) fn fail(&self, state: &mut State, cause: &TopicError) -> TopicError {
        let failed = state.failed.get_or_insert_with(|| TopicError::NeedsReopen {
            path: self.dir.clone(),
            reason: cause.to_string(),
        });
        failed.clone()
    }
}
