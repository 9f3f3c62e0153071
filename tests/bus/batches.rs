//! Handlers that take many events at a time.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use typebus::{Event, EventBus, Subscription};

use crate::rig::*;
use crate::support::{LONG, Seen};
use crate::tasks::{entered, workers};

/// A linger that outlasts every wait of a test.
const NEVER: Duration = Duration::from_secs(3600);

fn numbers(batch: &[Arc<A>]) -> Vec<u64> {
    batch.iter().map(|a| a.0).collect()
}

fn record_batches(bus: &EventBus, size: usize, linger: Duration) -> (Subscription, Seen<Vec<u64>>) {
    let seen = Seen::new();
    let handler = cloned!(seen => move |batch: &[Arc<A>]| seen.push(numbers(batch)));
    (
        bus.on::<A>()
            .subscribe_batch(size, linger, handler)
            .unwrap(),
        seen,
    )
}

suite! {
    all fn a_batch_goes_when_it_is_full(on) {
        let bus = on.bus();
        let (batched, seen) = record_batches(&bus, 3, NEVER);
        publish_all(&bus, 0..7);
        assert_eq!(seen.wait_for(2), [[0, 1, 2], [3, 4, 5]]);
        assert!(batched.stats().queued >= 1);
    }

    all fn a_batch_handler_may_own_what_it_changes(on) {
        let (bus, seen, mut total) = (on.bus(), Seen::new(), std::cell::Cell::new(0));
        let add = cloned!(seen => move |batch: &[Arc<A>]| {
            *total.get_mut() += batch.len();
            seen.push(total.get());
        });
        let _batched = bus.on::<A>().subscribe_batch(2, NEVER, add).unwrap();
        publish_all(&bus, 0..4);
        assert_eq!(seen.wait_for(2), [2, 4]);
    }

    all fn a_batch_goes_after_its_linger_however_often_events_come(on) {
        const LINGER: Duration = Duration::from_millis(30);
        let bus = on.bus();
        let ((_batched, seen), start) = (record_batches(&bus, 100_000, LINGER), Instant::now());
        publish_all(&bus, [0]);
        assert_eq!(seen.wait_for(1), [[0]]);
        assert!(start.elapsed() >= LINGER);
        while seen.get().len() < 2 {
            assert!(start.elapsed() < LONG, "each event started the linger again");
            publish_all(&bus, [1]);
            // Not a wait for anything: the pace of the traffic.
            thread::sleep(LINGER / 30);
        }
    }

    all fn a_batch_goes_at_once_on_flush_cancel_join_and_shutdown(on) {
        let ends: [fn(&EventBus, &Subscription); 4] = [
            |bus, _| bus.flush(LONG).unwrap(),
            |_, batched| batched.cancel(),
            |_, batched| batched.join(LONG).unwrap(),
            |bus, _| bus.shutdown(LONG).unwrap(),
        ];
        for end in ends {
            let bus = on.bus();
            let (batched, seen) = record_batches(&bus, 10, NEVER);
            publish_all(&bus, 0..4);
            end(&bus, &batched);
            assert_eq!(seen.wait_for(1), [[0, 1, 2, 3]]);
        }
    }

    all fn flush_hurries_a_batch_of_follow_ups_and_later_batches_linger_again(on) {
        let bus = on.bus();
        let ((_batched, seen), follow_ups) = (record_batches(&bus, 2, NEVER), bus.publisher());
        let _first = bus.subscribe::<B>(move |b| Ok(follow_ups.publish(A(b.0))?));
        bus.publish(B(0)).unwrap();
        settle(&bus);
        assert_eq!(seen.get(), [[0]]);
        publish_all(&bus, 1..5);
        assert_eq!(seen.wait_for(3)[1..], [[1, 2], [3, 4]]);
    }

    /// Under `sync` the publisher goes on while the handler is stuck, so that has a thread of its own.
    all fn a_batch_takes_all_that_is_waiting_up_to_its_size(on) {
        let (bus, stall, sizes) = (on.bus(), Stall::new(), Seen::new());
        let handler = stall.handler();
        let _batched = bus.on::<A>().subscribe_batch(400, Duration::ZERO, cloned!(sizes => move |batch: &[Arc<A>]| {
            sizes.push(batch.len());
            batch.iter().for_each(|a| handler(a));
        })).unwrap();
        stall.begin(&bus);
        publish_all(&bus, 1..1000);
        stall.go.open();
        assert_eq!((settle(&bus).delivered, sizes.get()), (1000, vec![1, 400, 400, 199]));
        assert!(stall.seen.get().into_iter().eq(0..1000));
    }

    all fn a_batch_larger_than_the_queue_does_not_stall_its_publisher(on) {
        let bus = on.builder().capacity(2).build().unwrap();
        let (_batched, seen) = record_batches(&bus, 50, NEVER);
        publish_all(&bus, 0..120);
        settle(&bus);
        assert!(seen.get().concat().into_iter().eq(0..120) && seen.get().iter().all(|batch| batch.len() <= 50));
    }

    all fn a_lingering_batch_holds_up_no_other_subscriber(on) {
        let bus = on.bus();
        let (_batched, (_plain, seen)) = ([(); 5].map(|()| record_batches(&bus, 10, NEVER)), record(&bus));
        publish_all(&bus, 0..3);
        assert_eq!(seen.wait_for(3), [0, 1, 2]);
    }

    all fn it_is_retried_whole_and_then_each_event_is_a_dead_letter(on) {
        let (seen, errors) = (Seen::new(), Seen::new());
        let bus = on.builder().on_error(cloned!(errors => move |letter| errors.push(letter.attempts()))).build().unwrap();
        let _batched = bus.on::<A>().attempts(2).subscribe_batch(3, NEVER, cloned!(seen => move |batch: &[Arc<A>]| {
            seen.push(numbers(batch));
            assert!(seen.get().len() > 1, "a panic is an attempt too");
            anyhow::ensure!(seen.get().len() > 2, "the database is down");
            Ok(())
        })).unwrap();
        publish_all(&bus, 0..3);
        assert_eq!((settle(&bus).failed, errors.get(), seen.get()), (3, vec![2; 3], vec![vec![0, 1, 2]; 2]));
        let letters = bus.dead_letters().drain();
        assert!(letters.iter().map(|letter| letter.downcast_ref::<A>().unwrap().0).eq(0..3));
        assert!(letters.iter().all(|letter| format!("{:#}", letter.error()).contains("database is down")));
        letters[1].redeliver().unwrap();
        assert_eq!((settle(&bus).delivered, seen.get().pop()), (1, Some(vec![1])));
    }

    all fn a_filter_keeps_events_out_and_a_tap_may_batch(on) {
        let (bus, seen, tapped) = (on.bus(), Seen::new(), Seen::new());
        let even = bus.on::<A>().filter(|a| a.0 % 2 == 0 && a.0 < 6);
        let _even = even.subscribe_batch(3, NEVER, cloned!(seen => move |batch: &[Arc<A>]| seen.push(numbers(batch)))).unwrap();
        let _tap = bus.on::<dyn Event>().subscribe_batch(100, NEVER, cloned!(tapped => move |batch: &[Arc<dyn Event>]| tapped.push(batch.len()))).unwrap();
        publish_all(&bus, 0..10);
        bus.publish(B(0)).unwrap();
        assert_eq!((settle(&bus).skipped, seen.get(), tapped.get()), (7, vec![vec![0, 2, 4]], vec![11]));
    }

    all fn an_abort_drops_a_lingering_batch(on) {
        let bus = on.bus();
        let (batched, seen) = record_batches(&bus, 10, NEVER);
        publish_all(&bus, 0..4);
        batched.abort();
        assert_eq!((settle(&bus).dropped, seen.get().len()), (4, 0));
    }

    all fn an_async_batch_is_owned_and_has_a_timeout(on) {
        let (runtime, bus, seen) = (workers(1), on.bus(), Seen::new());
        let timed = bus.on::<A>().timeout(Duration::from_millis(200));
        let _batched = entered(&runtime, || timed.subscribe_batch_async(2, NEVER, cloned!(seen => move |batch: Vec<Arc<A>>| cloned!(seen => async move {
            if batch[0].0 == 2 {
                std::future::pending::<()>().await;
            }
            seen.push(numbers(&batch));
        })))).unwrap();
        publish_all(&bus, 0..5);
        assert_eq!((settle(&bus).failed, seen.get()), (2, vec![vec![0, 1], vec![4]]));
    }
}

#[test]
fn a_size_or_a_linger_out_of_range_is_refused() {
    let bus = EventBus::new();
    for (size, linger, named) in [
        (0, LONG, "1 to "),
        (usize::MAX, LONG, "1 to "),
        (1, Duration::MAX, "linger"),
    ] {
        let refused = bus
            .on::<A>()
            .subscribe_batch(size, linger, |_: &[Arc<A>]| {});
        let refusal = refused.unwrap_err().to_string();
        assert!(refusal.contains(named), "{refusal}");
    }
    assert!(bus.subscribers().is_empty());
}

/// The batches after one pump, if the first call publishes two events and outlasts the linger.
fn batches_after_a_slow_call(capacity: usize) -> Vec<Vec<u64>> {
    const LINGER: Duration = Duration::from_millis(300);
    let (manual, seen) = (typebus::dispatch::Manual::new(), Seen::new());
    let bus = EventBus::builder()
        .dispatcher(manual.clone())
        .build()
        .unwrap();
    let follow_ups = bus.publisher();
    let handler = cloned!(seen => move |batch: &[Arc<A>]| {
        seen.push(numbers(batch));
        if batch[0].0 == 0 {
            (3..5).for_each(|n| follow_ups.publish(A(n)).unwrap());
            // Not a wait for anything: the length of the call.
            thread::sleep(LINGER + LINGER / 5);
        }
    });
    let batched = bus
        .on::<A>()
        .capacity(capacity)
        .subscribe_batch(3, LINGER, handler)
        .unwrap();
    publish_all(&bus, 0..3);
    manual.pump(usize::MAX);
    batched.abort();
    seen.get()
}

/// Behind a full queue there may be publishers, who need the linger to fill the batch.
#[test]
fn the_wait_behind_a_call_is_part_of_the_linger_unless_the_queue_is_full() {
    assert_eq!(batches_after_a_slow_call(9), [vec![0, 1, 2], vec![3, 4]]);
    assert_eq!(batches_after_a_slow_call(2), [[0, 1, 2]]);
}
