//! Choosing a partition for a record that names none.

use std::sync::Arc;

use crate::event::Key;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::store::{Result, TopicError};
use crate::topic::broker::entry::Entry;

#[derive(Clone)]
pub(crate) struct Partitioner {
    /// The running totals of the weights.
    totals: Option<Arc<[u64]>>,
}

impl Partitioner {
    pub(crate) fn new(weights: Option<&[u32]>, partitions: u32) -> Result<Self> {
        let Some(weights) = weights else {
            return Ok(Self { totals: None });
        };
        if weights.len() != partitions as usize {
            let reason = format!("there must be one for each of the {partitions} partitions");
            return Err(TopicError::invalid("weights", reason));
        }
        if weights.iter().all(|&weight| weight == 0) {
            return Err(TopicError::invalid(
                "weights",
                "at least one must be more than zero",
            ));
        }
        let totals = weights.iter().scan(0, |total, &weight| {
            *total += u64::from(weight);
            Some(*total)
        });
        let totals = Some(totals.collect());
        Ok(Self { totals })
    }

    #[inline]
    pub(crate) fn choose(&self, topic: &Entry, key: Option<&Key<'_>>) -> u32 {
        let partitions = topic.partitions();
        if partitions == 1 {
            return 0;
        }
        if let Some(key) = key {
            return key.slot(partitions);
        }
        let turn = topic.publishing.turn.fetch_add(1, Relaxed);
        match self.totals.as_deref() {
            Some(totals @ [.., sum]) => totals.partition_point(|&t| t <= turn % sum) as u32,
            _ => (turn % u64::from(partitions)) as u32,
        }
    }
}
