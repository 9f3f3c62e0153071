//! How many rounds a flush needs.
//!
//! A round notes where the subscribed topics end, and waits for every subscription to get there. If
//! a handler published meanwhile, or a group changed, another round follows.
//!
//! While others publish too, handlers may never stop. Each round still takes a chain of follow-up
//! events one topic further, and each topic in the chain grows. So once there have been more such
//! rounds than topics that grew, every chain has been followed to its end.

use std::collections::HashMap;
use std::sync::Arc;

use super::catalog::Catalog;
use super::entry::Entry;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::wait::Hold;
use crate::store::Result;
use crate::topic::consume::control::{EndOffsets, FlushRequest};
use crate::topic::offload;

/// A topic as the first round that had it found it.
struct Baseline {
    follow_ups_done: u64,
    records: Option<u64>,
}

impl Catalog {
    /// Leaves in `noted` the last ends that the store reported.
    pub(super) async fn rounds(&self, noted: &mut Option<Arc<EndOffsets>>) -> Result<()> {
        let state = &self.state;
        let (mut baselines, mut busy_rounds) = (HashMap::new(), 0);
        loop {
            let done_before = state.follow_ups.done.load(SeqCst);
            let consumers = state.consumers();
            if consumers.is_empty() {
                return Ok(());
            }
            let mut topics: Vec<_> = consumers.iter().flat_map(|c| c.topics()).collect();
            topics.sort_by_key(|topic| topic.id);
            topics.dedup_by_key(|topic| topic.id);
            for topic in &topics {
                baselines.entry(topic.id).or_insert_with(|| Baseline {
                    follow_ups_done: topic.publishing.follow_ups.done.load(SeqCst),
                    records: None,
                });
            }
            let ends = noted.insert(Arc::new(self.ends_of(&topics).await?));

            let (mut grown, mut is_busy) = (0, false);
            for topic in &topics {
                let baseline = baselines.get_mut(&topic.id).expect("it was just added");
                let records: u64 = ends.get(topic).unwrap_or_default().iter().sum();
                let growth = records.saturating_sub(*baseline.records.get_or_insert(records));
                let follow_ups = topic.publishing.follow_ups.begun.load(SeqCst);
                grown += usize::from(growth > 0);
                is_busy |= growth > follow_ups - baseline.follow_ups_done;
            }
            busy_rounds += usize::from(is_busy);

            let (hold, caught_up) = Hold::new();
            for control in consumers {
                control.request_flush(FlushRequest::new(ends, &hold));
            }
            drop(hold);
            caught_up.opened().await;
            if state.follow_ups.begun.load(SeqCst) == done_before || busy_rounds > grown {
                return Ok(());
            }
        }
    }

    async fn ends_of(&self, topics: &[Arc<Entry>]) -> Result<EndOffsets> {
        if !self.is_remote() {
            return EndOffsets::of(topics);
        }
        let topics = topics.to_vec();
        offload::on_new_thread(move || EndOffsets::of(&topics))?.await
    }
}
