//! What becomes of an async call whose future is dropped.

use std::pin::pin;
use std::time::Duration;

use typebus::EventBus;

use crate::rig::*;
use crate::tasks::try_finish;

#[test]
fn a_dropped_recv_async_loses_no_event() {
    let bus = EventBus::new();
    let receiver = bus.receiver::<A>();
    let mut waiting = Box::pin(receiver.recv_async());
    assert!(try_finish(waiting.as_mut()).is_none());
    bus.publish(A(1)).unwrap();
    drop(waiting);
    assert_eq!(receiver.try_recv().unwrap().0, 1);
}

#[test]
fn a_publish_async_that_is_dropped_in_a_backoff_ends_the_retries_and_calls_the_other_handlers() {
    let bus = EventBus::new();
    let retrying = bus.on::<A>().attempts(2).backoff(Duration::from_secs(3600));
    let _failing = retrying.subscribe(|_| anyhow::bail!("no")).unwrap();
    let (_later, seen) = record(&bus);
    assert!(try_finish(pin!(bus.publish_async(A(1)))).is_none());
    let stats = settle(&bus);
    assert_eq!((stats.failed, stats.retried, seen.get()), (1, 0, vec![1]));
}
