//! Trying a record again, unless its subscription is leaving.

use std::pin::pin;

use super::control::ConsumerControl;
use super::policy::Commit;
use crate::worker::{CallResult, Count, Delivery, Ending, Permit};

/// Sees a record through its attempts, and counts all but a failure. `None` if the subscription is to
/// end during a backoff, which leaves the record for the group.
pub(super) async fn settle(
    control: &ConsumerControl,
    commit: Commit,
    first: CallResult,
    again: impl FnMut() -> CallResult,
) -> Option<Ending> {
    let (subscriber, mut permit) = (&control.subscriber, Permit::default());
    let leaving = pin!(control.leaving());
    let delivery = Delivery {
        layers: None,
        events: 1,
        permit: &mut permit,
        // A record that is committed already would be lost.
        interrupt: (commit == Commit::AfterHandling).then_some(leaving as _),
    };
    let ending = subscriber.attempt(delivery, Some(first), again).await;
    match ending {
        Ending::Aborted if !subscriber.aborted.is_open() => return None,
        Ending::Aborted | Ending::Evicted => subscriber.count(Count::Dropped, 1),
        Ending::Skipped => subscriber.count(Count::Skipped, 1),
        Ending::Delivered | Ending::Consumed => subscriber.count(Count::Delivered, 1),
        Ending::Failed { .. } => {}
    }
    Some(ending)
}
