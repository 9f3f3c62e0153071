//! The inbox: handlers on a main loop's thread, with `&mut` state.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::pin::pin;
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use futures_lite::future::block_on;
use typebus::{Event, EventBus, Inbox, LocalSubscription, Overflow, PublishErrorKind};

use crate::rig::*;
use crate::support::{LONG, Latch, Seen, eventually};
use crate::tasks::{entered, try_finish, workers};

type Log = Vec<u64>;

/// A bus, and an inbox whose state is a log.
fn open(on: On) -> (EventBus, Inbox<Log>) {
    let bus = on.bus();
    let inbox = bus.inbox();
    (bus, inbox)
}

fn log_each(inbox: &Inbox<Log>) -> LocalSubscription {
    inbox.subscribe::<A>(|log, a| log.push(a.0))
}

/// Pumps all that waits into a new log.
fn drain(inbox: &Inbox<Log>) -> Log {
    let mut log = Log::new();
    inbox.pump(&mut log, usize::MAX);
    log
}

suite! {
    all fn handlers_run_only_when_pumped_and_need_not_be_send(on) {
        let ((bus, inbox), threads, mut log) = (open(on), Rc::new(RefCell::new(Vec::new())), Log::new());
        let local = inbox.subscribe::<A>(cloned!(threads => move |log, a| {
            threads.borrow_mut().push(thread::current().id());
            log.push(a.0);
        }));
        thread::scope(|scope| drop(scope.spawn(|| publish_all(&bus, 0..5))));
        bus.flush(LONG).unwrap();
        assert_eq!((threads.borrow().len(), local.stats().queued), (0, 5));
        assert_eq!([0, 2, 9, 9].map(|max| inbox.clone().pump(&mut log, max)), [0, 2, 3, 0]);
        assert_eq!((log, settle(&bus).delivered), (vec![0, 1, 2, 3, 4], 5));
        assert_eq!(*threads.borrow(), [thread::current().id(); 5]);
    }

    all fn pump_for_stops_at_its_budget_or_when_nothing_waits(on) {
        let ((bus, inbox), mut log) = (open(on), Log::new());
        let (_local, again) = (log_each(&inbox), bus.publisher());
        publish_all(&bus, 0..3);
        assert_eq!(inbox.pump_for(&mut log, Duration::MAX), 3);
        let _endless = inbox.subscribe::<B>(move |_, b| Ok(again.publish(B(b.0 + 1))?));
        bus.publish(B(0)).unwrap();
        assert!(inbox.pump_for(&mut log, Duration::from_millis(5)) > 0);
        assert_eq!(bus.stats().queued, 1);
    }

    all fn events_come_in_publish_order_across_types_and_keys(on) {
        let (bus, inbox) = open(on);
        let _all = [log_each(&inbox), inbox.subscribe::<Keyed>(|log, e| log.push(e.1))];
        for n in (0..100).step_by(2) {
            bus.publish(A(n)).unwrap();
            bus.publish(Keyed(n, n + 1)).unwrap();
        }
        assert!(drain(&inbox).into_iter().eq(0..100));
    }

    all fn handlers_go_by_priority_then_age_and_break_consumes_the_event(on) {
        let ((bus, inbox), mut log) = (open(on), Log::new());
        let (_elsewhere, seen) = record(&bus);
        let first = inbox.subscribe::<A>(|log, _| log.push(1));
        let tap = inbox.subscribe::<dyn Event>(|log, _| {
            log.push(2);
            anyhow::Ok(())
        });
        let dialog = bus.on::<A>().priority(9).subscribe_local(&inbox, |log, a| {
            log.push(0);
            if a.0 == 1 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }).unwrap();
        publish_all(&bus, 0..3);
        assert_eq!((inbox.pump(&mut log, 100), log), (3, vec![0, 1, 2, 0, 0, 1, 2]));
        assert_eq!([&dialog, &first, &tap].map(|local| local.stats().skipped), [0, 1, 1]);
        assert_eq!((settle(&bus).skipped, seen.get()), (2, vec![0, 1, 2]));
    }

    all fn a_dropped_subscription_is_never_called_again_even_for_the_event_in_hand(on) {
        let ((bus, inbox), dialog) = (open(on), Rc::new(RefCell::new(None)));
        let _closer = inbox.subscribe::<A>(cloned!(dialog => move |_, a| if a.0 == 1 {
            dialog.take();
        }));
        *dialog.borrow_mut() = Some(log_each(&inbox));
        publish_all(&bus, 0..4);
        assert_eq!((drain(&inbox), settle(&bus).dropped), (vec![0], 3));
    }

    all fn a_handler_may_drop_itself_and_subscribe_its_successor(on) {
        let ((bus, inbox), own) = (open(on), Rc::new(RefCell::new(None)));
        *own.borrow_mut() = Some(inbox.subscribe::<A>(cloned!(own, inbox => move |log, _| {
            log.push(100);
            drop(own.take());
            log_each(&inbox).detach();
        })));
        publish_all(&bus, 0..2);
        assert_eq!(drain(&inbox), [100]);
        publish_all(&bus, [2]);
        assert_eq!((drain(&inbox), Rc::strong_count(&own)), (vec![2], 1));
    }

    all fn a_handler_may_pump_another_inbox_and_its_own(on) {
        let (bus, inbox) = open(on);
        let (other, own, publisher) = (bus.inbox::<u64>(), inbox.clone(), bus.publisher());
        let _counting = other.subscribe::<A>(|count, _| *count += 1);
        let _pumping = inbox.subscribe::<A>(move |log, a| {
            let mut count = 0;
            other.pump(&mut count, 1);
            publisher.publish(B(a.0 + count)).unwrap();
            own.pump(log, 1);
            log.push(a.0);
        });
        let _apart = bus.on::<B>().capacity(8).subscribe_local(&inbox, |log: &mut Log, b: &B| log.push(b.0)).unwrap();
        let _after = inbox.subscribe::<A>(|log, a| log.push(a.0 + 2));
        bus.publish(A(10)).unwrap();
        assert_eq!(drain(&inbox), [11, 10, 12]);
    }

    all fn handlers_are_dropped_on_the_inboxs_thread_whoever_ends_the_bus(on) {
        let ((bus, inbox), threads) = (open(on), Seen::new());
        let witness = OnDrop::new(cloned!(threads => move || threads.push(thread::current().id())));
        inbox.subscribe::<A>(move |_, _| _ = &witness).detach();
        publish_all(&bus, [0]);
        thread::spawn(move || drop(bus)).join().unwrap();
        drop(inbox);
        assert_eq!(threads.get(), [thread::current().id()]);
    }

    all fn dropping_the_inbox_ends_its_subscriptions_and_frees_a_waiting_publisher(on) {
        let bus = on.builder().capacity(2).build().unwrap();
        let inbox = bus.inbox();
        log_each(&inbox).detach();
        publish_all(&bus, 0..2);
        let publisher = thread::spawn(cloned!(bus => move || publish_all(&bus, 2..10)));
        drop(inbox);
        publisher.join().unwrap();
        let stats = settle(&bus);
        assert!(stats.dropped >= 2 && stats.dropped + stats.dead_events == 10 && !bus.has_subscribers::<A>(), "{stats:?}");
    }

    all fn the_task_that_pumps_may_publish_into_the_headroom_and_then_waits(on) {
        let bus = on.builder().capacity(2).headroom(50).build().unwrap();
        let inbox = bus.inbox();
        let _local = log_each(&inbox);
        for n in 0..52 {
            assert!(try_finish(pin!(bus.publish_async(A(n)))).is_some_and(|sent| sent.is_ok()), "{n}");
        }
        let (mut last, mut log) = (pin!(bus.publish_async(A(52))), Log::new());
        assert!(try_finish(last.as_mut()).is_none());
        inbox.pump(&mut log, usize::MAX);
        block_on(last).unwrap();
        inbox.pump(&mut log, usize::MAX);
        assert!(log.into_iter().eq(0..53));
    }

    all fn its_own_thread_is_never_blocked_and_others_wait_for_room(on) {
        let bus = on.builder().capacity(2).headroom(50).build().unwrap();
        let inbox = bus.inbox();
        let _local = log_each(&inbox);
        publish_all(&bus, 0..52);
        assert_eq!(bus.publish(A(52)).unwrap_err().kind(), PublishErrorKind::Full);
        let mut log = Log::new();
        thread::scope(|scope| {
            scope.spawn(|| publish_all(&bus, 52..500));
            while log.len() < 500 {
                block_on(inbox.ready());
                inbox.pump(&mut log, 7);
            }
        });
        assert!(log.into_iter().eq(0..500));
    }

    queued fn a_handler_on_another_thread_waits_for_the_pump_unless_it_would_block_an_executor(on) {
        let bus = on.builder().capacity(2).headroom(5).build().unwrap();
        let (inbox, follow_ups, mut log) = (bus.inbox(), bus.publisher(), Log::new());
        let _local = log_each(&inbox);
        let _flood = bus.subscribe::<B>(move |b| (0..b.0).try_for_each(|n| Ok(follow_ups.publish(A(n))?)));
        if !matches!(on, On::PerHandler | On::Sharded | On::Pool | On::Ring) {
            bus.publish(B(500)).unwrap();
            eventually("the headroom is full", || bus.stats().failed == 1);
            return assert!(drain(&inbox).into_iter().eq(0..7));
        }
        bus.publish(B(500)).unwrap();
        while log.len() < 500 && bus.stats().failed == 0 {
            inbox.pump(&mut log, 1);
            thread::yield_now();
        }
        assert!(log.into_iter().eq(0..500));
    }

    queued fn a_handler_does_not_wait_for_the_pump_while_that_thread_waits_for_the_bus(on) {
        let bus = on.builder().capacity(2).build().unwrap();
        let (inbox, follow_ups, done) = (bus.inbox(), bus.publisher(), bus.publisher());
        let (_local, results) = (log_each(&inbox), bus.on::<C>().capacity(100).receiver().unwrap());
        let _flood = bus.subscribe::<B>(move |b| {
            (b.0 * 10..b.0 * 10 + 10).for_each(|n| follow_ups.publish(A(n)).unwrap());
            done.publish(C(b.0)).unwrap();
        });
        // Each wait begins with the handler idle or blocked on the full inbox, and needs it to go on.
        bus.publish(B(0)).unwrap();
        assert_eq!(results.recv().unwrap().0, 0);
        (1..20).for_each(|n| bus.publish(B(n)).unwrap());
        block_on(bus.flush_async(LONG)).unwrap();
        (20..40).for_each(|n| block_on(bus.publish_async(B(n))).unwrap());
        bus.flush(LONG).unwrap();
        assert!(drain(&inbox).into_iter().eq(0..400));
    }

    queued fn a_handler_that_fills_the_inbox_lets_an_async_request_receipt_or_join_end(on) {
        struct Ask;
        impl Event for Ask {}
        impl typebus::Request for Ask {
            type Reply = ();
        }
        let bus = on.builder().capacity(2).build().unwrap();
        let (inbox, follow_ups) = (bus.inbox(), bus.publisher());
        let _local = log_each(&inbox);
        let flood = bus.on::<Ask>().respond(move |_| (0..10).try_for_each(|n| Ok(follow_ups.publish(A(n))?))).unwrap();
        // The first request goes the general way, and the second the fast way.
        (0..2).for_each(|_| block_on(bus.request_async(Ask, LONG)).unwrap());
        block_on(bus.publish_tracked(Ask).ok().unwrap().wait_async(LONG)).unwrap();
        assert!(bus.publish(Ask).is_ok());
        block_on(flood.join_async(LONG)).unwrap();
        assert_eq!(drain(&inbox).len(), 40);
    }

    all fn an_async_handler_waits_for_the_pump_but_lets_a_flush_on_that_thread_end(on) {
        let (bus, runtime) = (on.builder().capacity(2).headroom(20).build().unwrap(), workers(1));
        let (inbox, follow_ups, mut log) = (bus.inbox(), bus.publisher(), Log::new());
        let _local = log_each(&inbox);
        let _flood = entered(&runtime, || bus.on::<B>().subscribe_async(move |b| cloned!(follow_ups => async move {
            for n in 0..b.0 {
                follow_ups.publish_async(A(n)).await.unwrap();
            }
        }))).unwrap();
        bus.publish(B(20)).unwrap();
        bus.flush(LONG).unwrap();
        bus.publish(B(100)).unwrap();
        assert!(bus.flush(Duration::from_millis(20)).is_err());
        while log.len() < 120 {
            block_on(inbox.ready());
            inbox.pump(&mut log, 3);
        }
        assert!(log.into_iter().eq((0..20).chain(0..100)));
    }

    all fn a_wake_hook_may_pump_a_replay_before_the_subscribe_has_returned(on) {
        thread_local!(static PUMP: RefCell<Option<Box<dyn Fn()>>> = const { RefCell::new(None) });
        let ((bus, inbox), seen) = (open(on), Seen::new());
        let retained = bus.retain::<A>(1);
        bus.publish(A(7)).unwrap();
        PUMP.set(Some(Box::new(cloned!(inbox, seen => move || seen.push(drain(&inbox))))));
        inbox.on_wake(|| PUMP.with_borrow(|pump| pump.iter().for_each(|pump| pump())));
        let _late = retained.on().subscribe_local(&inbox, |log, a| log.push(a.0)).unwrap();
        PUMP.take();
        assert_eq!(seen.get().concat(), [7]);
    }

    all fn flush_and_shutdown_on_its_thread_get_past_a_handler_that_has_filled_it(on) {
        let bus = on.builder().capacity(2).build().unwrap();
        let (inbox, follow_ups) = (bus.inbox(), bus.publisher());
        let _local = log_each(&inbox);
        let _flood = bus.subscribe::<B>(move |b| (b.0..b.0 + 10).for_each(|n| follow_ups.publish(A(n)).unwrap()));
        bus.publish(B(0)).unwrap();
        bus.flush(LONG).unwrap();
        bus.publish(B(10)).unwrap();
        bus.shutdown(LONG).unwrap();
        assert!(drain(&inbox).into_iter().eq(0..20));
    }

    all fn a_flood_in_a_queue_of_its_own_delays_no_key_press(on) {
        let ((bus, inbox), mut log) = (open(on), Log::new());
        let _progress = bus.on::<B>().capacity(1000).subscribe_local(&inbox, |log, _| log.push(100)).unwrap();
        let _keys = log_each(&inbox);
        (0..1000).for_each(|n| bus.publish(B(n)).unwrap());
        publish_all(&bus, 0..3);
        assert_eq!(inbox.pump(&mut log, 4), 4);
        (0..2).for_each(|_| assert_eq!(inbox.pump(&mut log, 1), 1));
        assert!(log == [0, 100, 1, 100, 2, 100] || log == [100, 0, 100, 1, 100, 2], "{log:?}");
    }

    all fn the_wake_hook_and_ready_say_when_there_is_something_to_do_again(on) {
        let ((bus, inbox), wakes) = (open(on), Seen::new());
        let _local = log_each(&inbox);
        inbox.on_wake(cloned!(wakes => move || wakes.push(())));
        for round in 0..3 {
            drain(&inbox);
            let (before, mut ready) = (wakes.get().len(), pin!(inbox.ready()));
            assert!(try_finish(ready.as_mut()).is_none());
            thread::scope(|scope| {
                scope.spawn(|| publish_all(&bus, 0..100));
                block_on(ready);
            });
            assert!((1..10).contains(&(wakes.get().len() - before)), "round {round}");
            inbox.pump(&mut Log::new(), 99);
            assert!(try_finish(pin!(inbox.ready())).is_some(), "one is left");
        }
    }

    all fn a_wake_hook_that_panics_or_publishes_costs_no_publisher(on) {
        let ((bus, inbox), woken) = (open(on), Latch::new());
        let (_local, weak) = (log_each(&inbox), bus.downgrade());
        inbox.on_wake(cloned!(woken => move || if !woken.is_open() {
            woken.open();
            weak.publish(A(1)).unwrap();
            panic!("a hook");
        }));
        publish_all(&bus, [0]);
        assert_eq!(drain(&inbox), [0, 1]);
    }

    all fn retries_and_dead_letters_work_as_anywhere(on) {
        let ((bus, inbox), mut log) = (open(on), Log::new());
        let retrying = bus.on::<A>().attempts(2).backoff(Duration::from_millis(2));
        let local = retrying.subscribe_local(&inbox, |log, a| {
            log.push(a.0);
            assert_ne!(log.len(), 1, "a panic is an attempt too");
            anyhow::ensure!(log.len() > 2, "not yet");
            Ok(())
        }).unwrap();
        publish_all(&bus, 0..2);
        while log.len() < 3 {
            block_on(inbox.ready());
            inbox.pump(&mut log, 10);
        }
        assert_eq!((local.stats().failed, local.stats().retried), (1, 1));
        bus.dead_letters().drain()[0].redeliver().unwrap();
        inbox.pump(&mut log, 10);
        assert_eq!((log, settle(&bus).delivered), (vec![0, 0, 1, 0], 2));
    }

    all fn keys_filters_drop_policies_replays_and_receipts_work_as_anywhere(on) {
        let bus = on.bus();
        let retained = bus.retain::<Keyed>(10);
        bus.publish(Keyed(7, 70)).unwrap();
        let options = [
            bus.on::<Keyed>().key(1),
            bus.on::<Keyed>().filter(|e| e.1 > 3),
            bus.on::<Keyed>().capacity(1).overflow(Overflow::DropOldest),
            retained.on().latest_per_key(),
        ];
        let inboxes = options.map(|options| {
            let inbox = bus.downgrade().inbox::<Log>();
            options.subscribe_local(&inbox, |log, e| log.push(e.1)).unwrap().detach();
            inbox
        });
        (0..5).for_each(|n| bus.publish(Keyed(n % 2, n)).unwrap());
        let receipt = bus.publish_tracked(Keyed(1, 5)).unwrap();
        assert!(receipt.wait(Duration::ZERO).is_err());
        assert_eq!(inboxes.each_ref().map(drain), [vec![1, 3, 5], vec![4, 5], vec![5], vec![70, 4, 5]]);
        assert!(receipt.wait(LONG).unwrap().delivered >= 4);
    }

    all fn its_thread_is_told_that_waiting_for_its_own_delivery_would_deadlock(on) {
        let (bus, inbox) = open(on);
        let _local = log_each(&inbox);
        let waited = bus.publish_tracked(A(0)).unwrap().wait(LONG);
        assert!(matches!(waited, Err(typebus::WaitError::WouldDeadlock)), "{waited:?}");
    }

    all fn an_unheard_event_that_asks_not_to_be_kept_is_only_counted(on) {
        struct Frame(#[expect(dead_code, reason = "it is only dropped")] OnDrop);
        impl Event for Frame {
            fn keep_when_dead(&self) -> bool {
                false
            }
        }
        let (bus, dropped) = (on.bus(), Latch::new());
        bus.publish(Frame(OnDrop::opening(&dropped))).unwrap();
        bus.publish(serde_json::json!({"kept": true})).unwrap();
        dropped.wait();
        let [kept] = &bus.dead_events().drain()[..] else { panic!("one is kept") };
        assert_eq!((settle(&bus).dead_events, &kept.downcast_ref::<serde_json::Value>().unwrap()["kept"]), (2, &true.into()));
    }
}

#[test]
fn an_inbox_refuses_the_options_that_it_would_ignore_by_name() {
    let (bus, inbox) = open(On::Sync);
    for (options, name) in [
        (
            bus.on::<A>().dispatcher(typebus::dispatch::PerHandler),
            "dispatcher",
        ),
        (bus.on::<A>().concurrency(2), "concurrency"),
        (bus.on::<A>().priority(1).capacity(4), "priority"),
    ] {
        let refusal = options
            .subscribe_local(&inbox, |_, _| {})
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(name), "{refusal}");
    }
}

#[test]
fn a_mut_handler_that_fills_the_inbox_lets_that_thread_have_its_lock() {
    crate::support::within_deadline(|| {
        let bus = EventBus::builder().capacity(2).build().unwrap();
        let (inbox, follow_ups, entered) = (bus.inbox(), bus.publisher(), Latch::new());
        let _local = log_each(&inbox);
        let _flood = bus.subscribe_mut::<B>(cloned!(entered => move |b| {
            entered.open();
            (0..b.0).for_each(|n| follow_ups.publish(A(n)).unwrap());
        }));
        thread::scope(|scope| {
            scope.spawn(|| bus.publish(B(10)).unwrap());
            entered.wait();
            bus.publish(B(0)).unwrap();
        });
        assert!(drain(&inbox).into_iter().eq(0..10));
    });
}

#[test]
fn with_the_headroom_full_a_handler_fails_only_if_the_inboxs_thread_waits_with_no_deadline() {
    crate::support::within_deadline(|| {
        let bus = On::PerHandler.builder().capacity(2).headroom(3);
        let bus = bus.build().unwrap();
        let (inbox, follow_ups, mut log) = (bus.inbox(), bus.publisher(), Log::new());
        let _local = log_each(&inbox);
        let _flood =
            bus.subscribe::<B>(move |b| (0..b.0).try_for_each(|n| Ok(follow_ups.publish(A(n))?)));
        bus.publish(B(20)).unwrap();
        while bus.stats().published < 1 + 5 {
            assert!(bus.flush(Duration::from_millis(5)).is_err());
        }
        assert!(bus.flush(Duration::from_millis(20)).is_err());
        while log.len() < 20 {
            block_on(inbox.ready());
            inbox.pump(&mut log, 1);
        }
        bus.publish(B(20)).unwrap();
        bus.flush(Duration::MAX).unwrap();
        assert_eq!((bus.stats().failed, drain(&inbox).len()), (1, 5));
    });
}
