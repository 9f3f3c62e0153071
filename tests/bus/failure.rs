//! Guarantee 6: failure stays local, and is seen.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use typebus::{DeadEvent, Event, Key, RedeliverError, WeakBus};

use crate::rig::*;
use crate::support::{LONG, Seen};

/// Panics without the message that the panic hook would print.
fn quiet_panic(message: &'static str) -> ! {
    resume_unwind(Box::new(message))
}

suite! {
    all fn a_panic_in_a_handler_and_in_the_hook_costs_one_dead_letter(on) {
        let hooked = Seen::new();
        let bus = on.builder().capacity(4).on_error(cloned!(hooked => move |letter| {
            hooked.push(letter.downcast_ref::<A>().unwrap().0);
            quiet_panic("the hook");
        })).build().unwrap();
        let fragile = bus.on::<A>().name("fragile").subscribe(|a| if a.0 == 3 { quiet_panic("three") }).unwrap();
        let (_sibling, seen) = record(&bus);
        publish_all(&bus, 0..40);
        let stats = settle(&bus);
        assert_eq!((stats.failed, stats.delivered, hooked.get(), seen.get().len()), (1, 79, vec![3], 40));
        let [letter] = &fragile.dead_letters()[..] else { panic!("one letter") };
        assert_eq!((letter.subscriber(), letter.attempts(), letter.error().to_string()), ("fragile", 1, "panicked: three".into()));
    }

    all fn retries_wait_in_place(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let retrying = bus.on::<A>().attempts(3).backoff(Duration::from_millis(2));
        let subscription = retrying.subscribe(cloned!(seen => move |a| {
            seen.push((a.0, Instant::now()));
            ensure!(a.0 != 1, "never");
            Ok(())
        })).unwrap();
        publish_all(&bus, 0..3);
        assert_eq!(settle(&bus).retried, 2);
        let (numbers, times): (Vec<_>, Vec<_>) = seen.get().into_iter().unzip();
        assert_eq!((numbers, subscription.dead_letters()[0].attempts()), (vec![0, 1, 1, 1, 2], 3));
        assert!(times[2] - times[1] >= Duration::from_millis(2) && times[3] - times[2] >= Duration::from_millis(4));
    }

    queued fn abort_cuts_a_backoff_short(on) {
        let (bus, tried) = (on.builder().attempts(2).backoff(10 * LONG).max_backoff(10 * LONG).build().unwrap(), Seen::new());
        let subscription = bus.subscribe::<A>(cloned!(tried => move |_| {
            tried.push(());
            bail!("always")
        }));
        publish_all(&bus, [1]);
        tried.wait_for(1);
        subscription.abort();
        assert_eq!(settle(&bus).dropped, 1);
    }

    all fn a_dead_letter_is_redelivered_to_its_subscriber_alone(on) {
        let (bus, mended, seen) = (on.bus(), Arc::new(AtomicBool::new(false)), Seen::new());
        let subscription = bus.subscribe::<A>(cloned!(mended, seen => move |a| {
            ensure!(mended.load(Ordering::SeqCst), "not yet");
            seen.push(a.0);
            Ok(())
        }));
        let (_sibling, sibling) = record(&bus);
        publish_all(&bus, [1]);
        settle(&bus);
        mended.store(true, Ordering::SeqCst);
        let letter = bus.dead_letters().drain().remove(0);
        letter.redeliver().unwrap();
        let stats = settle(&bus);
        assert_eq!((seen.get(), sibling.get(), stats.published, stats.accepted), (vec![1], vec![1], 1, 3));
        drop(subscription);
        assert_eq!(letter.redeliver(), Err(RedeliverError::Closed));
    }

    all fn the_dead_letter_queue_is_empty_before_a_failure_and_after_a_drain(on) {
        let bus = on.bus();
        let _failing = bus.subscribe::<A>(|_| bail!("always"));
        assert!(bus.dead_letters().is_empty());
        publish_all(&bus, [1]);
        settle(&bus);
        assert!(!bus.dead_letters().is_empty());
        bus.dead_letters().drain();
        assert!(bus.dead_letters().is_empty());
    }

    all fn a_noisy_subscriber_evicts_only_its_own_letters(on) {
        let bus = on.builder().dead_letter_limit(3).build().unwrap();
        let quiet = bus.on::<A>().filter(|a| a.0 == 0).subscribe(|_| bail!("once")).unwrap();
        let noisy = bus.subscribe::<A>(|_| bail!("always"));
        publish_all(&bus, 0..10);
        assert_eq!(settle(&bus).skipped, 9);
        let numbers = |letters: Vec<typebus::DeadLetter>| Vec::from_iter(letters.iter().map(|l| l.downcast_ref::<A>().unwrap().0));
        assert_eq!((numbers(quiet.dead_letters()), numbers(noisy.dead_letters())), (vec![0], vec![7, 8, 9]));
        assert_eq!((bus.dead_letters().len(), bus.dead_letters().evicted()), (4, 7));
        quiet.join(LONG).unwrap();
        assert_eq!(quiet.dead_letters().len(), 1);
        noisy.join(LONG).unwrap();
        assert_eq!(bus.dead_letters().len(), 3, "ended subscriptions share one limit");
    }

    /// Guarantee 10.
    all fn a_dead_letter_keeps_only_its_own_event(on) {
        struct Holding(u64, #[expect(dead_code)] Arc<()>);
        impl Event for Holding {}
        let (bus, held) = (on.bus(), Arc::new(()));
        let _all = [bus.subscribe::<Holding>(|e| if e.0 == 50 { bail!("this one") } else { Ok(()) }), bus.subscribe::<Holding>(|_| {})];
        (0..100).for_each(|n| bus.publish(Holding(n, held.clone())).unwrap());
        settle(&bus);
        assert_eq!(Arc::strong_count(&held), 2);
        bus.dead_letters().drain();
        assert_eq!(Arc::strong_count(&held), 1);
    }

    all fn a_panicking_filter_is_a_failed_delivery(on) {
        let bus = on.builder().attempts(5).build().unwrap();
        let subscription = bus.on::<A>().filter(|_| quiet_panic("filter")).subscribe(|_| {}).unwrap();
        publish_all(&bus, [1]);
        assert_eq!((settle(&bus).failed, subscription.dead_letters()[0].attempts()), (1, 1));
    }

    all fn a_panic_in_key_reaches_the_publisher_with_nothing_published(on) {
        struct Keyless(bool);
        impl Event for Keyless {
            fn key(&self) -> Option<Key<'_>> {
                self.0.then(|| quiet_panic("key"))
            }
        }
        let bus = on.bus();
        let _subscription = bus.subscribe::<Keyless>(|_| {});
        for _ in 0..2 {
            assert!(catch_unwind(AssertUnwindSafe(|| bus.publish(Keyless(true)))).is_err());
            bus.publish(Keyless(false)).unwrap();
        }
        assert_eq!((settle(&bus).published, bus.stats().delivered), (2, 2));
    }

    all fn panicking_destructors_cost_nobody(on) {
        let bus = on.bus();
        let bomb = || OnDrop::new(|| quiet_panic("drop"));
        let captured = bomb();
        let subscription = bus.subscribe::<OnDrop>(move |_| _ = &captured);
        (0..5).for_each(|_| bus.publish(bomb()).unwrap());
        subscription.join(LONG).unwrap();
        bus.publish(bomb()).unwrap();
        assert_eq!(settle(&bus).delivered, 5);
    }

    /// Two panics in one destructor would abort the process.
    all fn a_filter_and_its_handler_may_both_panic_when_dropped(on) {
        let (bus, dropped) = (on.bus(), Seen::new());
        let [in_filter, in_handler] = [(); 2].map(|()| OnDrop::new(cloned!(dropped => move || {
            dropped.push(());
            quiet_panic("drop")
        })));
        let filtered = bus.on::<A>().filter(move |_| {
            _ = &in_filter;
            true
        });
        filtered.subscribe(move |_| _ = &in_handler).unwrap().join(LONG).unwrap();
        assert_eq!(dropped.get().len(), 2);
    }

    all fn dead_events_never_loop(on) {
        let bus = on.bus();
        let weak = bus.downgrade();
        let subscription = bus.subscribe::<DeadEvent>(move |_| {
            weak.publish(B(0))?;
            bail!("and it fails too")
        });
        publish_all(&bus, [1]);
        let stats = settle(&bus);
        assert_eq!((stats.dead_events, stats.failed, stats.skipped), (2, 1, 1));
        assert!(subscription.dead_letters()[0].downcast_ref::<DeadEvent>().is_some());
    }

    all fn dead_letters_never_loop(on) {
        let weak = Arc::new(OnceLock::<WeakBus>::new());
        let bus = on.builder().on_error(cloned!(weak => move |letter| {
            weak.get().unwrap().publish(A(0)).unwrap();
            letter.redeliver().unwrap();
        })).build().unwrap();
        weak.set(bus.downgrade()).unwrap();
        let _failing = bus.subscribe::<A>(|_| bail!("always"));
        publish_all(&bus, [1, 2]);
        assert_eq!(settle(&bus).failed, 6);
    }
}
