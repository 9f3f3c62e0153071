//! What a subscription does about failures, commits and gaps.

use std::ops::Range;

use crate::worker::ErrorHook;

/// What a subscription does when a record has failed in every attempt.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnFailure {
    /// Make it a dead letter, commit it, and go on.
    #[default]
    DeadLetter,
    /// Report it and end the subscription, leaving it uncommitted and out of the dead-letter topic.
    Stop,
}

/// When a member of a group commits a record.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Commit {
    /// Once it is handled, so a crash repeats records and loses none.
    #[default]
    AfterHandling,
    /// Before the handler is called, so a crash may lose one and repeats none. The subscription
    /// waits for the store once for each record.
    BeforeHandling,
}

/// Records that retention removed before a subscription had read them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap<'a> {
    /// Their topic.
    pub topic: &'a str,
    /// Their partition.
    pub partition: u32,
    /// Their offsets.
    pub missed: Range<u64>,
}

type GapHook = Box<dyn Fn(&Gap<'_>) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Policy {
    pub(crate) on_failure: OnFailure,
    pub(crate) on_error: Option<ErrorHook>,
    pub(crate) on_gap: Option<GapHook>,
}
