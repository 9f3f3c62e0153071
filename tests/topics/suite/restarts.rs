//! A pattern's group from one start to the next, and whose turn it is.

use typebus::{Subscription, TopicError};

use super::*;
use crate::support::{Latch, eventually};

fn member(fx: &Fixture, seen: &Seen<u64>) -> Subscription {
    let pattern = fx.broker.matching::<Order>(fx.name("orders.*")).json();
    let member = pattern.consumer().group(fx.name("g"));
    member.subscribe(note(seen)).unwrap()
}

fn written(fx: &Fixture, name: &str, ids: impl IntoIterator<Item = u64>) -> Topic<Order> {
    let topic = fx.builder(name).create().unwrap();
    publish(&topic, ids);
    topic
}

#[test]
fn a_patterns_group_reads_all_of_a_topic_that_was_made_while_it_was_away() {
    run(|fx| {
        let seen = Seen::new();
        written(fx, "orders.old", [0]);
        member(fx, &seen).join(LONG).unwrap();
        written(fx, "orders.new", [1, 2]);
        let _again = member(fx, &seen);
        fx.flush();
        assert_eq!(seen.get(), [1, 2]);
    });
}

#[test]
fn a_patterns_group_has_started_even_if_no_topic_matched_then() {
    run(|fx| {
        let seen = Seen::new();
        member(fx, &seen).join(LONG).unwrap();
        written(fx, "orders.new", [1, 2]);
        let _again = member(fx, &seen);
        fx.flush();
        assert_eq!(seen.get(), [1, 2]);
        let topics = fx.broker.topics().unwrap();
        assert!(!topics.iter().any(|name| name.contains("typebus-")));
    });
}

#[test]
fn a_patterns_group_that_was_deleted_starts_at_the_latest_again() {
    run(|fx| {
        let (orders, seen) = (written(fx, "orders.old", [0]), Seen::new());
        member(fx, &seen).join(LONG).unwrap();
        eventually("the group is empty", || {
            let deleted = orders.delete_group(&fx.name("g"));
            !matches!(deleted, Err(TopicError::GroupActive { .. }))
        });
        let _again = member(fx, &seen);
        publish(&orders, [1]);
        fx.flush();
        assert_eq!(seen.get(), [1]);
    });
}

#[test]
fn a_topic_that_never_runs_dry_starves_no_other_topic_of_a_pattern() {
    run(|fx| {
        let (busy, heard) = (written(fx, "orders.busy", [0]), Latch::new());
        let pattern = fx.broker.matching::<Order>(fx.name("orders.*")).json();
        let (quiet, hear) = (fx.builder("orders.quiet").create().unwrap(), heard.clone());
        let earliest = pattern.consumer().start(Start::Earliest);
        let _sub = earliest.subscribe(move |record| match record.id {
            1 => hear.open(),
            _ if hear.is_open() => {}
            _ => drop(publish(&busy, [0])),
        });
        publish(&quiet, [1]);
        heard.wait();
    });
}
