//! Requests and their responders.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_lite::future::block_on;
use typebus::dispatch::Inline;
use typebus::{
    Event, EventBus, Key, Overflow, PublishErrorKind, Request, RequestError, Subscription,
    SubscriptionBuilder,
};

use crate::rig::*;
use crate::support::{LONG, Latch, Seen, within_deadline};
use crate::tasks::{entered, on_each_runtime, try_finish, workers};

/// A key, and a number. `T` makes distinct types.
pub struct Ask<const T: u8 = 0>(pub u64, pub u64);

impl<const T: u8> Event for Ask<T> {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.into())
    }
}

impl<const T: u8> Request for Ask<T> {
    type Reply = u64;
}

pub fn ask(bus: &EventBus, key: u64, number: u64) -> Result<u64, RequestError> {
    bus.request(Ask::<0>(key, number), LONG)
}

macro_rules! assert_fails {
    ($result:expr, $error:pat) => {
        match $result {
            Err($error) => {}
            other => panic!("expected {}, and got {other:?}", stringify!($error)),
        }
    };
}

/// A responder that echoes, and is stuck in a request that nobody waits for.
fn stalled(bus: &EventBus, options: SubscriptionBuilder<Ask>) -> (Subscription, Stall) {
    let stall = Stall::new();
    let handler = stall.handler();
    let responder = options.respond(move |ask| {
        handler(&A(ask.1));
        Ok(ask.1)
    });
    bus.publish(Ask::<0>(0, 0)).unwrap();
    stall.seen.wait_for(1);
    (responder.unwrap(), stall)
}

suite! {
    all fn a_request_gets_its_reply_and_is_heard_as_an_event(on) {
        let (bus, heard) = (on.bus(), Seen::new());
        let _responder = bus.on::<Ask>().respond(|ask| Ok(2 * ask.1)).unwrap();
        let _subscriber = bus.subscribe::<Ask>(cloned!(heard => move |ask| heard.push(ask.1)));
        let (tap, weak) = (bus.receiver::<dyn Event>(), bus.downgrade());
        let replies = [
            ask(&bus, 0, 1),
            weak.request(Ask::<0>(0, 2), LONG),
            block_on(bus.request_async(Ask::<0>(0, 3), LONG)),
            block_on(weak.request_async(Ask::<0>(0, 4), Duration::MAX)),
        ];
        assert_eq!((replies.map(Result::unwrap), tap.try_iter().count()), ([2, 4, 6, 8], 4));
        let stats = settle(&bus);
        assert_eq!((stats.published, stats.delivered, heard.get()), (4, 12, vec![1, 2, 3, 4]));
    }

    all fn each_of_many_callers_gets_its_own_reply_from_an_async_responder(on) {
        let (runtime, bus) = (workers(2), on.builder().capacity(2).build().unwrap());
        let _responder = entered(&runtime, || bus.on::<Ask>().concurrency(3).respond_async(|ask: Arc<Ask>| async move {
            tokio::task::yield_now().await;
            Ok(ask.0 * 1000 + ask.1)
        })).unwrap();
        std::thread::scope(|scope| for key in 0..4 {
            let bus = &bus;
            scope.spawn(move || (0..50).for_each(|n| assert_eq!(ask(bus, key, n).unwrap(), key * 1000 + n)));
        });
        assert_eq!(settle(&bus).delivered, 200);
    }

    all fn with_no_responder_it_fails_unpublished(on) {
        let bus = on.bus();
        let (_subscriber, _tap) = (bus.subscribe::<Ask>(|_| {}), bus.subscribe::<dyn Event>(|_| {}));
        assert_fails!(ask(&bus, 0, 0), RequestError::NoResponder);
        let _other_key = bus.on::<Ask>().key(1).respond(|_| Ok(0)).unwrap();
        assert_fails!(block_on(bus.request_async(Ask::<0>(0, 0), LONG)), RequestError::NoResponder);
        let stats = settle(&bus);
        assert_eq!((stats.published, stats.accepted, stats.dead_events), (0, 0, 0));
    }

    all fn a_keys_responder_goes_before_the_types_and_a_second_is_refused(on) {
        let (bus, calls) = (on.bus(), Seen::new());
        let answer = |on: SubscriptionBuilder<Ask>, reply: u64| on.respond(cloned!(calls => move |_| {
            calls.push(reply);
            Ok(reply)
        }));
        let (_of_type, of_key) = (answer(bus.on(), 100).unwrap(), answer(bus.on().key(1), 1).unwrap());
        for second in [bus.on(), bus.on().key(1), bus.on().key(2).key(1)] {
            let refusal = answer(second, 0).unwrap_err().to_string();
            assert!(refusal.contains("respond"), "{refusal}");
        }
        assert_eq!([1, 2].map(|key| ask(&bus, key, 0).unwrap()), [1, 100]);
        drop(of_key);
        assert_eq!(ask(&bus, 1, 0).unwrap(), 100);
        let _successor = answer(bus.on().key(1).key(2), 2).unwrap();
        assert_eq!(ask(&bus, 1, 0).unwrap(), 2);
        settle(&bus);
        assert_eq!(calls.get(), [1, 100, 100, 2]);
    }

    all fn the_final_error_or_panic_goes_to_the_caller_and_makes_no_dead_letter(on) {
        let (bus, calls) = (on.bus(), AtomicU64::new(0));
        let _responder = bus.on::<Ask>().attempts(2).respond(move |ask| match (ask.1, calls.fetch_add(1, SeqCst)) {
            (0, _) | (2, 4) => Err(std::fmt::Error.into()),
            (1, _) => panic!("out of stock"),
            (_, call) => Ok(call),
        }).unwrap();
        assert!(matches!(ask(&bus, 0, 0), Err(RequestError::Failed(error)) if error.is::<std::fmt::Error>()));
        assert!(matches!(ask(&bus, 0, 1), Err(RequestError::Failed(error)) if format!("{error:#}").contains("out of stock")));
        assert_eq!(ask(&bus, 0, 2).unwrap(), 5);
        let stats = settle(&bus);
        assert_eq!((stats.failed, stats.delivered, stats.retried, bus.dead_letters().len()), (2, 1, 3, 0));
    }

    queued fn a_failure_is_a_dead_letter_once_the_caller_has_gone(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let handler = stall.handler();
        let _responder = bus.on::<Ask>().respond(move |ask| {
            handler(&A(ask.1));
            anyhow::bail!("too late")
        }).unwrap();
        assert_fails!(bus.request(Ask::<0>(0, 0), Duration::from_millis(5)), RequestError::Timeout);
        assert!(try_finish(pin!(bus.request_async(Ask::<0>(0, 1), LONG))).is_none());
        stall.go.open();
        assert_eq!(settle(&bus).failed, 2);
        assert!(bus.dead_letters().drain().iter().map(|letter| letter.downcast_ref::<Ask>().unwrap().1).eq([0, 1]));
    }

    queued fn a_cancelled_responder_answers_its_backlog_and_an_aborted_one_drops_it(on) {
        for abort in [false, true] {
            let bus = on.bus();
            let (responder, stall) = stalled(&bus, bus.on());
            let mut waiting = pin!(bus.request_async(Ask::<0>(0, 7), LONG));
            assert!(try_finish(waiting.as_mut()).is_none());
            if abort { responder.abort() } else { responder.cancel() }
            assert_fails!(ask(&bus, 0, 8), RequestError::NoResponder);
            stall.go.open();
            match abort {
                true => assert_fails!(block_on(waiting), RequestError::Dropped),
                false => assert_eq!(block_on(waiting).unwrap(), 7),
            }
        }
    }

    queued fn a_request_that_a_full_queue_drops_or_refuses_fails_at_once(on) {
        for overflow in [Overflow::DropNewest, Overflow::DropOldest, Overflow::Reject] {
            let bus = on.bus();
            let (_responder, stall) = stalled(&bus, bus.on().capacity(1).overflow(overflow));
            let mut older = pin!(bus.request_async(Ask::<0>(0, 1), LONG));
            assert!(try_finish(older.as_mut()).is_none());
            match overflow {
                Overflow::DropNewest => assert_fails!(ask(&bus, 0, 2), RequestError::Dropped),
                Overflow::Reject => assert_fails!(ask(&bus, 0, 2), RequestError::Refused(PublishErrorKind::Full)),
                _ => {
                    bus.publish(Ask::<0>(0, 2)).unwrap();
                    assert_fails!(block_on(older), RequestError::Dropped);
                }
            }
            stall.go.open();
        }
    }

    queued fn the_timeout_covers_the_wait_for_room(on) {
        let bus = on.builder().capacity(1).build().unwrap();
        let (_responder, stall) = stalled(&bus, bus.on());
        bus.publish(Ask::<0>(0, 1)).unwrap();
        let late = bus.request(Ask::<0>(0, 2), Duration::from_millis(5));
        assert_fails!(late, RequestError::Timeout | RequestError::Refused(PublishErrorKind::Timeout));
        stall.go.open();
        assert_eq!(settle(&bus).published, 2);
    }

    queued fn a_missed_shutdown_deadline_drops_a_request_and_later_ones_are_refused(on) {
        let bus = on.bus();
        let (_responder, stall) = stalled(&bus, bus.on());
        let mut waiting = pin!(bus.request_async(Ask::<0>(0, 1), LONG));
        assert!(try_finish(waiting.as_mut()).is_none());
        bus.shutdown(Duration::from_millis(5)).unwrap_err();
        assert_fails!(block_on(waiting), RequestError::Dropped);
        assert_fails!(ask(&bus, 0, 2), RequestError::Refused(PublishErrorKind::Closed));
        stall.go.open();
    }

    all fn a_request_that_the_responders_filter_turns_down_fails_at_once(on) {
        let bus = on.bus();
        let _responder = bus.on::<Ask>().filter(|ask| ask.1 > 0).respond(|ask| Ok(ask.1)).unwrap();
        assert_fails!(ask(&bus, 0, 0), RequestError::Dropped);
        assert_eq!((ask(&bus, 0, 1).unwrap(), settle(&bus).skipped), (1, 1));
    }

    all fn a_timeout_ends_an_inline_responders_retries_and_no_other_handlers(on) {
        for (is_async, backoff) in [(false, 10 * LONG), (true, 10 * LONG), (false, Duration::ZERO)] {
            let (bus, calls) = (on.bus(), Seen::new());
            let inline = || bus.on::<Ask>().dispatcher(Inline).attempts(3);
            let responder = inline().attempts(1_000_000).backoff(backoff).respond(|_| anyhow::bail!("no")).unwrap();
            let _other = inline().backoff(Duration::from_millis(10)).subscribe(cloned!(calls => move |_| {
                calls.push(());
                anyhow::ensure!(calls.get().len() == 3, "not yet");
                Ok(())
            })).unwrap();
            let (request, timeout) = (Ask::<0>(0, 0), Duration::from_millis(1));
            let reply = match is_async {
                true => block_on(bus.request_async(request, timeout)),
                false => bus.request(request, timeout),
            };
            assert_fails!(reply, RequestError::Timeout);
            assert_eq!((calls.get().len(), settle(&bus).delivered), (3, 1));
            let attempts = responder.dead_letters()[0].attempts();
            assert!(attempts == 1 || (backoff.is_zero() && attempts < 1_000_000));
        }
    }

    all fn options_that_a_responder_or_a_receiver_would_ignore_are_refused_by_name(on) {
        let bus = on.bus();
        let refusals = [
            ("respond", bus.retain::<Ask>(1).on().respond(|_| Ok(0)).unwrap_err()),
            ("retry_if", bus.on::<A>().retry_if(|_| true).receiver().unwrap_err()),
            ("jitter", bus.on::<A>().jitter(0.5).receiver().unwrap_err()),
        ];
        for (name, refusal) in refusals {
            assert!(refusal.to_string().contains(&format!("{name:?}")), "{refusal}");
        }
    }

    queued fn a_circle_of_requests_would_deadlock(on) {
        let (bus, refusals) = (on.bus(), Seen::new());
        let (weak, back) = (bus.downgrade(), bus.downgrade());
        let note = cloned!(refusals => move |reply: Result<u64, RequestError>| -> anyhow::Result<u64> {
            refusals.push(matches!(reply, Err(RequestError::WouldDeadlock)));
            Ok(0)
        });
        let _first = bus.on::<Ask<0>>().respond(cloned!(note => move |ask| match ask.1 {
            0 => Ok(0),
            1 => note(weak.request(Ask::<0>(0, 0), LONG)),
            _ => note(weak.request(Ask::<1>(0, 0), LONG)),
        })).unwrap();
        let _second = bus.on::<Ask<1>>().respond(move |_| note(back.request(Ask::<0>(0, 0), LONG))).unwrap();
        ask(&bus, 0, 1).unwrap();
        assert_eq!(refusals.get(), [true]);
        ask(&bus, 0, 2).unwrap();
        assert!(refusals.get()[1], "the innermost request is the one refused");
    }

    all fn an_inline_handlers_request_runs_at_once_to_a_depth_of_64(on) {
        let (bus, replies) = (on.bus(), Seen::new());
        let (weak, inner) = (bus.downgrade(), bus.downgrade());
        let _responder = bus.on::<Ask>().dispatcher(Inline).respond(move |ask| match inner.request(Ask::<0>(0, ask.1 + 1), LONG) {
            Err(RequestError::WouldDeadlock) => Ok(ask.1),
            reply => Ok(reply?),
        }).unwrap();
        let _caller = bus.on::<A>().dispatcher(Inline).subscribe(cloned!(replies => move |_| {
            replies.push(weak.request(Ask::<0>(0, 1), LONG).unwrap());
        })).unwrap();
        publish_all(&bus, 0..2);
        assert_eq!(replies.get(), [64, 64]);
    }
}

#[test]
fn async_responders_may_ask_each_other_but_not_in_a_circle() {
    within_deadline(|| {
        on_each_runtime(|| async {
            let bus = EventBus::new();
            let (weak, back) = (bus.downgrade(), bus.downgrade());
            let _first = bus
                .on::<Ask<0>>()
                .respond_async(move |ask: Arc<Ask<0>>| {
                    let weak = weak.clone();
                    async move { Ok(weak.request_async(Ask::<1>(0, ask.1), LONG).await?) }
                })
                .unwrap();
            let _second = bus
                .on::<Ask<1>>()
                .respond_async(move |ask: Arc<Ask<1>>| {
                    let back = back.clone();
                    async move {
                        if ask.1 == 0 {
                            assert_fails!(
                                back.request_async(Ask::<0>(0, 1), LONG).await,
                                RequestError::WouldDeadlock
                            );
                        }
                        Ok(ask.1)
                    }
                })
                .unwrap();
            for n in [5, 0] {
                assert_eq!(bus.request_async(Ask::<0>(0, n), LONG).await.unwrap(), n);
            }
        });
    });
}

#[test]
fn a_blocking_request_on_the_only_thread_of_the_responders_runtime_would_deadlock() {
    within_deadline(|| {
        crate::tasks::one_thread().block_on(async {
            let bus = EventBus::new();
            let _responder = bus.on::<Ask>().respond_async(|_| async { Ok(0) }).unwrap();
            assert_fails!(ask(&bus, 0, 0), RequestError::WouldDeadlock);
        });
    });
}

#[test]
fn a_request_fails_at_once_when_the_responders_runtime_is_dropped() {
    within_deadline(|| {
        let (runtime, bus) = (workers(1), EventBus::new());
        let _responder = entered(&runtime, || {
            bus.on::<Ask>().respond_async(|_| std::future::pending())
        })
        .unwrap();
        let mut waiting = pin!(bus.request_async(Ask::<0>(0, 0), LONG));
        assert!(try_finish(waiting.as_mut()).is_none());
        drop(runtime);
        assert_fails!(block_on(waiting), RequestError::Dropped);
    });
}

#[test]
fn async_requests_in_a_row_each_get_their_own_answer_whatever_its_type() {
    struct Spell(u64);
    impl Event for Spell {}
    impl Request for Spell {
        type Reply = String;
    }
    within_deadline(|| {
        on_each_runtime(|| async {
            let bus = EventBus::new();
            let _numbers = bus.on::<Ask>().respond_async(|ask: Arc<Ask>| async move {
                if ask.1.is_multiple_of(2) {
                    tokio::task::yield_now().await;
                }
                anyhow::ensure!(!ask.1.is_multiple_of(7), "{}", ask.1);
                Ok(ask.1)
            });
            let _words = bus
                .on::<Spell>()
                .respond_async(|spell: Arc<Spell>| async move { Ok(spell.0.to_string()) });
            for n in 0..100 {
                match bus.request_async(Ask::<0>(0, n), LONG).await {
                    Ok(reply) => assert!(reply == n && !n.is_multiple_of(7)),
                    Err(RequestError::Failed(error)) => {
                        assert_eq!(error.to_string(), n.to_string())
                    }
                    Err(other) => panic!("{other}"),
                }
                if n.is_multiple_of(3) {
                    let reply = bus.request_async(Spell(n), LONG).await;
                    assert_eq!(reply.unwrap(), n.to_string());
                }
            }
        });
    });
}

/// A timeout of a second or more is set only once the request has proved slow.
#[test]
fn a_long_timeout_ends_an_async_request_after_quick_ones_and_not_early() {
    within_deadline(|| {
        crate::tasks::one_thread().block_on(async {
            let (bus, timeout) = (EventBus::new(), Duration::from_secs(1));
            let responder = bus.on::<Ask>().respond_async(|ask: Arc<Ask>| async move {
                if ask.1 == 0 {
                    std::future::pending::<()>().await;
                }
                Ok(ask.1)
            });
            for n in 1..4 {
                assert_eq!(bus.request_async(Ask::<0>(0, n), LONG).await.unwrap(), n);
            }
            let began = std::time::Instant::now();
            let unanswered = bus.request_async(Ask::<0>(0, 0), timeout).await;
            assert_fails!(unanswered, RequestError::Timeout);
            assert!(began.elapsed() >= timeout);
            responder.unwrap().abort();
        });
    });
}

/// `Ask(key, depth)` asks the next key until the depth is 0, directly or through another responder.
#[test]
fn a_request_that_needs_a_call_of_concurrency_while_all_wait_for_it_would_deadlock() {
    within_deadline(|| {
        on_each_runtime(|| async {
            for is_relayed in [false, true] {
                let bus = EventBus::new();
                let (weak, back) = (bus.downgrade(), bus.downgrade());
                let chain = move |ask: Arc<Ask>| {
                    let (weak, key, depth) = (weak.clone(), ask.0 + 1, ask.1.checked_sub(1));
                    async move {
                        Ok(match depth {
                            None => key,
                            Some(n) if is_relayed => {
                                weak.request_async(Ask::<1>(key, n), LONG).await?
                            }
                            Some(n) => weak.request_async(Ask::<0>(key, n), LONG).await?,
                        })
                    }
                };
                let relay = move |ask: Arc<Ask<1>>| {
                    let back = back.clone();
                    async move { Ok(back.request_async(Ask::<0>(ask.0, ask.1), LONG).await?) }
                };
                let _chain = bus.on::<Ask>().concurrency(3).respond_async(chain).unwrap();
                let _relay = bus.on().concurrency(9).respond_async(relay).unwrap();
                for _ in 0..2 {
                    assert_eq!(bus.request_async(Ask::<0>(0, 2), LONG).await.unwrap(), 3);
                    let too_deep = bus.request_async(Ask::<0>(0, 3), LONG).await.unwrap_err();
                    let cause = anyhow::Error::new(too_deep);
                    assert!(format!("{cause:#}").contains("would deadlock"), "{cause:#}");
                }
            }
        });
    });
}

#[test]
fn a_request_to_a_responder_whose_calls_wait_for_a_receipt_is_no_deadlock() {
    within_deadline(|| {
        let (runtime, bus, stall) = (workers(2), On::PerHandler.bus(), Stall::new());
        let (weak, back, is_waiting) = (bus.downgrade(), bus.downgrade(), Latch::new());
        let respond = cloned!(is_waiting => move |ask: Arc<Ask>| cloned!(weak, is_waiting => async move {
            if ask.0 == 0 {
                let receipt = weak.publish_tracked_async(A(0)).await?;
                let mut report = pin!(receipt.wait_async(LONG));
                assert!(futures_lite::future::poll_once(&mut report).await.is_none());
                is_waiting.open();
                report.await?;
            }
            Ok(ask.0)
        }));
        let _responder = entered(&runtime, || bus.on().concurrency(1).respond_async(respond));
        let (_slow, replies) = (bus.subscribe::<A>(stall.handler()), Seen::new());
        // The receipt names this handler's worker too, although that is done with the event.
        let _quick = bus.subscribe::<A>(cloned!(replies => move |a| if a.0 == 1 {
            let mut reply = pin!(back.request_async(Ask::<0>(1, 0), LONG));
            replies.push(try_finish(reply.as_mut()).map(Result::ok));
            replies.push(Some(block_on(reply).ok()));
        }));
        bus.publish(Ask::<0>(0, 0)).unwrap();
        is_waiting.wait();
        bus.publish(A(1)).unwrap();
        let first = replies.wait_for(1);
        stall.go.open();
        assert_eq!(first, [None]);
        assert_eq!(replies.wait_for(2)[1], Some(Some(1)));
    });
}
