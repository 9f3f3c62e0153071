//! `latest_per_key` in a batch that is filling, whose events have left the queue but are still waiting.

use std::any::TypeId;
use std::collections::HashMap;
use std::mem;

use super::{QueueSource, QueuedJob};
use crate::runtime::unwind;
use crate::worker::{Ending, OrderKey, Source};

/// Where in the batch the event of each type and key is.
pub(super) type BatchKeys = HashMap<(TypeId, OrderKey), usize, foldhash::fast::RandomState>;

impl QueueSource {
    /// Adds `job` to `jobs`, in the place of any of the same type and key, which is skipped.
    pub(super) fn add_latest(&mut self, jobs: &mut Vec<QueuedJob>, mut job: QueuedJob) {
        let places = self.batch_keys.get_or_insert_default();
        if jobs.is_empty() {
            places.clear();
        }
        let event = job.job.item.event.view();
        let Ok(key) = unwind::catch(|| OrderKey::of(event)) else {
            return jobs.push(job);
        };
        let place = places.entry((event.kind().id(), key)).or_insert(jobs.len());
        let context = job.job.item.context.as_ref();
        if context.is_some_and(|context| context.is_redelivered) {
            *place = jobs.len();
        }
        let Some(older) = jobs.get_mut(*place) else {
            return jobs.push(job);
        };
        // A flush that waited for the older event now waits for this one.
        if older.job.epoch < job.job.epoch {
            job.job.item.epoch.clone_from(&older.job.item.epoch);
            job.job.epoch = older.job.epoch;
        }
        let mut older = mem::replace(older, job);
        older.job.end(&Ending::Skipped);
        self.finish(older);
    }
}
