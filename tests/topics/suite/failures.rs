use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use typebus::{Message, OnFailure, TopicError};

use super::*;

/// A handler that notes every call, and fails on one id.
fn failing_on(id: u64, seen: &Seen<u64>) -> impl Fn(&Record<Order>) -> anyhow::Result<()> + use<> {
    let noted = note(seen);
    move |record| {
        noted(record);
        anyhow::ensure!(record.id != id, "card declined");
        Ok(())
    }
}

#[test]
fn a_record_is_tried_three_times_in_place_and_then_is_a_dead_letter() {
    run(|fx| {
        let (orders, seen, errors) = (fx.orders(1), Seen::new(), Seen::new());
        let hook = errors.clone();
        let consumer = orders.consumer().name("billing");
        let consumer = consumer.on_error(move |letter| hook.push(letter.error().to_string()));
        let sub = consumer.subscribe(failing_on(1, &seen)).unwrap();
        publish(&orders, 0..3);
        fx.flush();
        assert_eq!(seen.get(), [0, 1, 1, 1, 2]);
        assert_eq!(errors.get(), ["card declined"]);
        assert_eq!((sub.stats().retried, sub.stats().failed), (2, 1));

        let [letter] = &sub.dead_letters()[..] else {
            panic!("expected one dead letter")
        };
        assert_eq!((letter.subscriber(), letter.attempts()), ("billing", 3));
        assert_eq!(letter.downcast_ref::<Order>(), Some(&order(1)));
        assert_eq!(letter.record::<Order>().unwrap().position(), at(0, 1));
    });
}

#[test]
fn a_panic_is_a_failed_attempt_and_backoff_waits_between_attempts() {
    run(|fx| {
        let (orders, calls) = (fx.orders(1), Seen::new());
        let noted = calls.clone();
        let sub = orders.consumer().backoff(BRIEF).subscribe(move |_| {
            noted.push(Instant::now());
            assert!(noted.get().len() > 2, "not yet");
        });
        publish(&orders, [1]);
        fx.flush();
        let calls = calls.get();
        assert!(calls[1] - calls[0] >= BRIEF && calls[2] - calls[1] >= 2 * BRIEF);
        assert_eq!((calls.len(), sub.unwrap().stats().failed), (3, 0));
    });
}

#[test]
fn a_dead_letter_is_redelivered_to_its_subscriber_only() {
    run(|fx| {
        let (orders, handled, other) = (fx.orders(1), Seen::new(), Seen::new());
        let mended = Arc::new(AtomicBool::new(false));
        let (works, noted) = (mended.clone(), note(&handled));
        let sub = fx.member(&orders, "g").subscribe(move |record| {
            anyhow::ensure!(works.load(SeqCst) || record.id != 1);
            noted(record);
            Ok(())
        });
        let (sub, _other) = (sub.unwrap(), orders.subscribe(note(&other)));
        publish(&orders, 0..3);
        fx.flush();
        mended.store(true, SeqCst);
        sub.dead_letters()[0].redeliver().unwrap();
        fx.flush();
        assert_eq!((handled.get(), other.get()), (vec![0, 2, 1], list(0..3)));
        assert_eq!(fx.commits(&orders, "g"), [3]);
    });
}

#[test]
fn a_groups_dead_letter_is_a_record_that_says_where_it_came_from_and_can_go_back() {
    run(|fx| {
        let (orders, seen) = (fx.orders(2), Seen::new());
        let member = fx.member(&orders, "g").attempts(2);
        let sub = member.subscribe(failing_on(7, &seen)).unwrap();
        let message = Message::new(keyed(7, "ada"))
            .partition(1)
            .header("trace", "t1");
        orders.publish_message(message).unwrap();
        fx.flush();
        assert_eq!(fx.commits(&orders, "g"), [0, 1]);
        sub.join(LONG).unwrap();

        let letters = fx.broker.topic::<Order>(fx.dead_letter_topic(&orders, "g"));
        let letters = letters.json().open().unwrap();
        assert_eq!(letters.partitions(), 1);
        let letter = take(&mut earliest(&letters).reader().unwrap(), 1).remove(0);
        assert_eq!(
            (letter.event(), letter.key()),
            (&keyed(7, "ada"), Some(&b"ada"[..]))
        );
        let origin = letter.origin().unwrap();
        assert_eq!(
            (origin.topic, origin.group),
            (orders.name(), &*fx.name("g"))
        );
        assert_eq!((origin.position, origin.attempts), (at(1, 0), 2));
        assert_eq!(origin.error, "card declined");

        let mut reader = orders.consumer().reader().unwrap();
        orders.republish(&letter).unwrap();
        let back = take(&mut reader, 1).remove(0);
        assert_eq!((back.id, back.origin()), (7, None));
        assert_eq!(back.headers().get_str("trace"), Some("t1"));
    });
}

#[test]
fn a_long_error_is_cut_at_a_character_within_4_kib() {
    run(|fx| {
        let orders = fx.orders(1);
        let member = fx.member(&orders, "g").attempts(1);
        let _failing = member.subscribe(|_| anyhow::bail!("€".repeat(2000)));
        publish(&orders, 0..1);
        fx.flush();
        assert_eq!(fx.letters(&orders), [(0, "€".repeat(4096 / 3))]);
    });
}

#[test]
fn stop_ends_the_subscription_at_the_failure_and_leaves_it_uncommitted() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let member = fx
            .member(&orders, "g")
            .attempts(1)
            .on_failure(OnFailure::Stop);
        let sub = member.subscribe(failing_on(2, &seen)).unwrap();
        publish(&orders, 0..5);
        fx.flush();
        assert_eq!(
            (seen.get(), fx.commits(&orders, "g")),
            (list(0..3), vec![2])
        );
        assert_eq!(sub.dead_letters()[0].error().to_string(), "card declined");

        let mut reader = fx.member(&orders, "g").reader().unwrap();
        assert_eq!(ids(&take(&mut reader, 3)), [2, 3, 4]);
    });
}

#[test]
fn a_dead_letter_topic_belongs_to_one_topic_and_group() {
    run(|fx| {
        let (short, long) = (fx.builder("a").create(), fx.builder("a.b").create());
        let group = fx.name("c");
        let _first = long
            .unwrap()
            .consumer()
            .group(&group)
            .subscribe(|_| ())
            .unwrap();
        let second = short.unwrap().consumer().group(format!("b.{group}"));
        assert_fails!(second.subscribe(|_| ()), TopicError::InvalidName { .. });
    });
}

#[test]
fn a_panic_in_on_error_costs_nothing() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let consumer = orders.consumer().attempts(1).on_error(|_| panic!("hook"));
        let sub = consumer.subscribe(failing_on(0, &seen)).unwrap();
        publish(&orders, 0..3);
        fx.flush();
        assert_eq!((seen.get(), sub.dead_letters().len()), (list(0..3), 1));
    });
}
