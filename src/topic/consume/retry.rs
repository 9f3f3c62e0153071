//! Trying a record again, unless its subscription is leaving.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::control::ConsumerControl;
use super::policy::Commit;
use crate::runtime::wait;
use crate::worker::{Attempt, Settled};

/// Sees a record through its attempts. `None` if the subscription is to end during a backoff, which
/// leaves the record for the group.
pub(super) async fn settle(
    control: &ConsumerControl,
    commit: Commit,
    first: Attempt,
    mut again: impl FnMut() -> Attempt,
) -> Option<Settled> {
    let subscriber = &control.subscriber;
    // A record that is committed already would be lost.
    if subscriber.retry.backoff.is_zero() || commit == Commit::BeforeHandling {
        return Some(subscriber.settle(first, again).await);
    }
    // An async call holds a clone until it is over, and is not cut short.
    let calls = Arc::new(());
    let counted = |attempt| match attempt {
        Attempt::Running(future) => {
            let call = calls.clone();
            Attempt::Running(Box::pin(async move {
                let _call = call;
                future.await
            }))
        }
        attempt => attempt,
    };
    let leaving_between_calls = async {
        control.leaving().await;
        // `unless` polls this whenever the attempts have moved on.
        poll_fn(|_| match Arc::strong_count(&calls) {
            1 => Poll::Ready(()),
            _ => Poll::Pending,
        })
        .await;
    };
    let settled = subscriber.settle(counted(first), || counted(again()));
    wait::unless(leaving_between_calls, settled).await
}
