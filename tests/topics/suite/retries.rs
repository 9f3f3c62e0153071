//! Which errors are tried again, and what cuts a backoff short.

use typebus::EventBus;

use super::*;

#[test]
fn retry_if_makes_the_dead_letter_at_once_for_the_errors_that_it_refuses() {
    run(|fx| {
        let orders = fx.orders(1);
        let member = fx
            .member(&orders, "g")
            .attempts(4)
            .backoff(BRIEF / 10)
            .jitter(1.0);
        let member = member.retry_if(|error| error.to_string() != "0");
        let member = member
            .subscribe(|record| anyhow::bail!("{}", record.id))
            .unwrap();
        publish(&orders, 0..2);
        fx.flush();
        let attempts: Vec<_> = member.dead_letters().iter().map(|l| l.attempts()).collect();
        assert_eq!((attempts, fx.letters(&orders).len()), (vec![1, 4], 2));
    });
}

#[test]
fn a_jitter_past_its_limit_is_refused_by_name() {
    run(|fx| {
        for fraction in [-0.1, 1.1, f64::NAN] {
            let refused = fx.orders(1).consumer().jitter(fraction).subscribe(|_| ());
            assert!(refused.unwrap_err().to_string().contains("jitter"));
        }
    });
}

#[test]
fn an_error_from_a_shutdown_is_not_tried_again() {
    run(|fx| {
        let (orders, bus) = (fx.orders(1), EventBus::new());
        bus.shutdown(LONG).unwrap();
        let member = fx.member(&orders, "g").backoff(HOUR);
        let member = member.subscribe(move |record| Ok(bus.publish(record.event().clone())?));
        publish(&orders, [0]);
        let error = fx.broker.flush(LONG).unwrap_err().to_string();
        assert!(error.contains("stays for the group"), "{error}");
        assert_eq!(member.unwrap().stats().retried, 0);
    });
}

#[test]
fn a_member_in_a_backoff_hands_a_partition_to_one_that_joins() {
    run(|fx| {
        let (orders, tried, seen) = (fx.orders(2), Seen::new(), Seen::new());
        let noted = note(&tried);
        let _old = fx
            .member(&orders, "g")
            .backoff(HOUR)
            .subscribe(move |record| {
                noted(record);
                anyhow::bail!("not now")
            });
        orders.publish_to(1, order(1)).unwrap();
        tried.wait_for(1);
        orders.publish_to(0, order(0)).unwrap();
        let _new = fx.member(&orders, "g").subscribe(note(&seen)).unwrap();
        let handed_over = seen.wait_for(1)[0];
        // The record of the partition that it keeps is still its own.
        assert_eq!(
            (tried.wait_for(2)[1], fx.letters(&orders)),
            (1 - handed_over, vec![])
        );
    });
}
