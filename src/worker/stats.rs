/// What a bus has done so far.
///
/// A delivery is one event for one subscriber. Whenever the bus is idle,
/// `accepted = delivered + failed + dropped + skipped + queued`, exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BusStats {
    /// Publishes that returned `Ok`.
    pub published: u64,
    /// Published events that nobody had subscribed to.
    pub dead_events: u64,
    /// Deliveries taken on, redeliveries included.
    pub accepted: u64,
    /// Deliveries that a handler completed, or that a receiver took.
    pub delivered: u64,
    /// Deliveries that became dead letters.
    pub failed: u64,
    /// Deliveries lost to a drop policy, an abort or a missed shutdown deadline.
    pub dropped: u64,
    /// Deliveries that were not to be made, as when a filter turned the event down, a newer one
    /// replaced it, or an inbox's handler consumed it.
    pub skipped: u64,
    /// Deliveries that are waiting or under way.
    pub queued: u64,
    /// Attempts after a delivery's first.
    pub retried: u64,
}

/// What has happened to one subscription's deliveries. The fields are those of [`BusStats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct SubscriptionStats {
    /// Events in its queue, the one being handled included.
    pub queued: u64,
    /// Deliveries that became dead letters.
    pub failed: u64,
    /// Deliveries that were lost.
    pub dropped: u64,
    /// Deliveries that were not to be made, as when its filter turned the event down.
    pub skipped: u64,
    /// Attempts after a delivery's first.
    pub retried: u64,
}

/// One of the counters. Those up to `Retried` are also kept for each subscriber.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Count {
    Failed,
    Dropped,
    Skipped,
    Retried,
    Delivered,
    Accepted,
    Published,
    DeadEvents,
}

impl Count {
    pub(super) const PER_SUBSCRIBER: usize = Self::Retried as usize + 1;
    pub(super) const ALL: usize = Self::DeadEvents as usize + 1;
}
