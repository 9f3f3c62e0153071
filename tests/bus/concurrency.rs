//! `concurrency(n)`: any `n` keys at a time, each in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::{Barrier, Semaphore};
use typebus::{EventBus, PublishErrorKind};

use crate::rig::*;
use crate::support::Seen;
use crate::tasks::{entered, workers};

suite! {
    all fn any_n_keys_run_at_a_time(on) {
        let (runtime, bus, together) = (workers(2), on.bus(), Arc::new(Barrier::new(8)));
        let _handler = entered(&runtime, || bus.on::<Keyed>().concurrency(8).subscribe_async(move |_| {
            cloned!(together => async move { _ = together.wait().await })
        })).unwrap();
        // Keys that were hashed over eight queues would collide in nearly every round.
        (0..80).for_each(|key| bus.publish(Keyed(key * 64, 0)).unwrap());
        assert_eq!(settle(&bus).delivered, 80);
    }

    all fn no_more_than_n_run_and_each_key_keeps_its_order(on) {
        let (runtime, bus, seen) = (workers(2), on.builder().capacity(8).build().unwrap(), Seen::new());
        let running = Arc::new(AtomicUsize::new(0));
        let _handler = entered(&runtime, || bus.on::<Keyed>().concurrency(3).subscribe_async(cloned!(seen => move |e: Arc<Keyed>| {
            cloned!(seen, running => async move {
                assert!(running.fetch_add(1, SeqCst) < 3);
                for _ in 0..e.1 % 4 {
                    tokio::task::yield_now().await;
                }
                seen.push((e.0, e.1));
                running.fetch_sub(1, SeqCst);
            })
        }))).unwrap();
        (0..700).for_each(|n| bus.publish(Keyed(n % 7, n)).unwrap());
        assert_eq!(settle(&bus).delivered, 700);
        (0..7).for_each(|key| assert!(seen.get().iter().filter(|e| e.0 == key).is_sorted()));
    }

    all fn a_slow_key_holds_up_no_other_while_the_queue_has_room(on) {
        let (runtime, bus, seen, gate) = (workers(1), on.bus(), Seen::new(), Arc::new(Semaphore::new(0)));
        let narrow = bus.on::<Keyed>().concurrency(2).capacity(10);
        let _handler = entered(&runtime, || narrow.subscribe_async(cloned!(seen, gate => move |e: Arc<Keyed>| {
            cloned!(seen, gate => async move {
                if e.0 == 0 {
                    drop(gate.acquire().await);
                }
                seen.push(e.1);
            })
        }))).unwrap();
        // More than `capacity` wait behind the slow key, and fewer than `n` times that.
        (0..15).for_each(|n| bus.publish(Keyed(0, 1000 + n)).unwrap());
        (1..=200).for_each(|key| bus.publish(Keyed(key, key)).unwrap());
        assert!(seen.wait_for(200).iter().all(|&value| value <= 200));
        let refusal = (15..60).find_map(|n| bus.try_publish(Keyed(0, 1000 + n)).err());
        assert_eq!(refusal.map(|refusal| refusal.kind()), Some(PublishErrorKind::Full));
        gate.close();
        settle(&bus);
        assert!(seen.get()[200..].is_sorted_by(|a, b| a + 1 == *b));
    }

    all fn a_key_in_its_backoff_takes_no_place_and_keeps_its_order(on) {
        let (runtime, bus, seen) = (workers(1), on.bus(), Seen::new());
        let hour = Duration::from_secs(3600);
        let patient = bus.on::<Keyed>().concurrency(2).attempts(2).backoff(hour).max_backoff(hour);
        let handler = entered(&runtime, || patient.subscribe_async(cloned!(seen => move |e: Arc<Keyed>| cloned!(seen => async move {
            anyhow::ensure!(e.0 >= 5 || e.1 > 0, "this key fails");
            seen.push(e.0);
            Ok(())
        })))).unwrap();
        (0..2).for_each(|value| (0..50).for_each(|key| bus.publish(Keyed(key, value)).unwrap()));
        assert!(seen.wait_for(90).iter().all(|&key| key >= 5));
        handler.abort();
        let stats = settle(&bus);
        assert_eq!((stats.delivered, stats.dropped + stats.failed), (90, 10));
    }

    all fn keyless_events_of_a_type_keep_their_order(on) {
        let (runtime, bus, seen) = (workers(2), on.bus(), Seen::new());
        let _handler = entered(&runtime, || bus.on::<Vec<u8>>().concurrency(8).subscribe_async(cloned!(seen => move |bytes: Arc<Vec<u8>>| {
            cloned!(seen => async move {
                for _ in 0..bytes[0] % 3 {
                    tokio::task::yield_now().await;
                }
                seen.push(bytes[0]);
            })
        }))).unwrap();
        (0..100).for_each(|n| bus.publish(vec![n]).unwrap());
        settle(&bus);
        assert!(seen.get().into_iter().eq(0..100));
    }
}

#[test]
fn a_concurrency_out_of_range_is_refused() {
    let (runtime, bus) = (workers(1), EventBus::new());
    for calls in [0, usize::MAX] {
        let refused = entered(&runtime, || {
            bus.on::<A>()
                .concurrency(calls)
                .subscribe_async(|_| async {})
        });
        let refusal = refused.unwrap_err().to_string();
        assert!(
            refusal.contains("concurrency") && refusal.contains("1 to "),
            "{refusal}"
        );
    }
}
