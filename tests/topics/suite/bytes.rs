//! What the stores of bytes, disk and Kafka, do beyond the common suite.

#[path = "reader_failures.rs"]
mod reader_failures;

use anyhow::{Result, ensure};
use typebus::{Codec, Topic, TopicError};

use crate::suite::*;
use crate::support::{LONG, Seen};

/// JSON with a field that `Order` does not know. It cannot read order 13, and cannot write 666.
struct Picky;

impl Codec<Order> for Picky {
    fn encode(&self, order: &Order, out: &mut Vec<u8>) -> Result<()> {
        assert_ne!(order.id, 666, "unwritable");
        out.extend(format!(r#"{{"id":{},"extra":true}}"#, order.id).bytes());
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Result<Order> {
        let order: Order = serde_json::from_slice(bytes)?;
        ensure!(order.id != 13, "unlucky");
        Ok(order)
    }
}

fn picky(fx: &Fixture) -> Topic<Order> {
    let chosen: Box<dyn Codec<Order>> = Box::new(Picky);
    fx.builder("orders").codec(chosen).create().unwrap()
}

/// The first `count` values of the group's dead-letter topic, each with its attempts.
fn dead_letters(fx: &Fixture, orders: &Topic<Order>, count: usize) -> Vec<(String, u32)> {
    let letters = fx.broker.topic::<String>(fx.dead_letter_topic(orders, "g"));
    let mut reader = earliest(&letters.raw().open().unwrap()).reader().unwrap();
    let letters = take(&mut reader, count).into_iter();
    letters
        .map(|l| (l.event().clone(), l.origin().unwrap().attempts))
        .collect()
}

#[test]
fn a_flood_of_records_that_do_not_decode_is_logged_as_a_few_lines_and_then_counts() {
    run(|fx| {
        let (log, orders, name) = (traces::log(), picky(fx), fx.name("flooded"));
        publish(&orders, std::iter::repeat_n(13, 20_000));
        let sub = earliest(&orders).name(&name).subscribe(|_| ()).unwrap();
        fx.flush();
        sub.join(LONG).unwrap();
        let mut lines = log.get();
        lines.retain(|line| line.contains(&name));
        let count = |line: &String| {
            let unlogged = line.split_once("unlogged=").map(|(_, count)| count.trim());
            let unlogged = unlogged.map_or(0, |count| count.parse::<u64>().unwrap());
            unlogged + u64::from(line.contains("a delivery failed"))
        };
        assert!((10..60).contains(&lines.len()), "{lines:?}");
        assert_eq!(
            (lines.iter().map(count).sum(), sub.stats().failed),
            (20_000u64, 20_000)
        );
    });
}

#[test]
fn a_record_that_does_not_decode_fails_alone_in_a_batch() {
    run(|fx| {
        let (orders, seen) = (picky(fx), Seen::new());
        publish(&orders, 11..16);
        let noted = seen.clone();
        let member = fx.member(&orders, "g");
        let _member = member.subscribe_batch(9, HOUR, move |batch| {
            ids(batch).into_iter().for_each(|id| noted.push(id))
        });
        fx.flush();
        assert_eq!(
            (seen.get(), fx.commits(&orders, "g")),
            (vec![11, 12, 14, 15], vec![5])
        );
        assert!(dead_letters(fx, &orders, 1)[0].0.contains("13"));
    });
}

#[test]
fn a_missing_codec_is_an_error_that_names_the_fix_and_creates_nothing() {
    run(|fx| {
        let bare = fx.broker.topic::<Order>(fx.name("orders")).create();
        assert!(bare.unwrap_err().to_string().contains("`.json()`"));
        assert_fails!(fx.builder("orders").open(), TopicError::UnknownTopic { .. });
        let pattern = fx.broker.matching::<Order>("orders.*").subscribe(|_| ());
        assert_fails!(pattern, TopicError::MissingCodec { .. });
    });
}

#[test]
fn postcard_round_trips() {
    run(|fx| {
        let orders = fx.builder("orders").postcard().create().unwrap();
        orders.publish(keyed(u64::MAX, "ada")).unwrap();
        let records = take(&mut earliest(&orders).reader().unwrap(), 1);
        assert_eq!(*records[0], keyed(u64::MAX, "ada"));
    });
}

#[test]
fn a_record_at_the_limit_is_kept_and_can_be_a_dead_letter_and_one_over_is_handed_back() {
    run(|fx| {
        const LIMIT: usize = 1 << 20;
        let blobs = fx
            .broker
            .topic::<Vec<u8>>(fx.name("blobs"))
            .raw()
            .create()
            .unwrap();
        let refused = blobs.publish(vec![7; LIMIT + 1]).unwrap_err();
        assert!(matches!(
            refused.error(),
            TopicError::TooLarge { limit: LIMIT, .. }
        ));
        assert_eq!(refused.into_event().len(), LIMIT + 1);

        assert_eq!(blobs.publish(vec![7; LIMIT]).unwrap(), at(0, 0));
        let member = fx
            .member(&blobs, "g")
            .subscribe(|_| anyhow::bail!("é".repeat(LIMIT)));
        fx.flush();
        let letters = member.unwrap().dead_letters();
        assert_eq!(letters[0].downcast_ref::<Vec<u8>>().unwrap().len(), LIMIT);
        assert_eq!(fx.commits(&blobs, "g"), [1]);
    });
}

#[test]
fn an_event_that_cannot_be_encoded_is_handed_back_with_the_rest_of_its_batch() {
    run(|fx| {
        let mut batch = vec![order(1), order(666), order(2)];
        let published = picky(fx).publish_batch(&mut batch);
        assert_fails!(published, TopicError::Encode { reason, .. } if reason.contains("unwritable"));
        assert_eq!(batch, [order(666), order(2)]);
    });
}

#[test]
fn dead_letters_hold_the_original_bytes_whether_or_not_they_decode() {
    run(|fx| {
        let (orders, seen) = (picky(fx), Seen::new());
        publish(&orders, 12..16);
        let noted = note(&seen);
        let sub = fx
            .member(&orders, "g")
            .attempts(1)
            .subscribe(move |record| {
                noted(record);
                ensure!(record.id != 14);
                Ok(())
            });
        fx.flush();
        assert_eq!(
            (seen.get(), sub.as_ref().unwrap().stats().failed),
            (vec![12, 14, 15], 2)
        );
        let value = |id| format!(r#"{{"id":{id},"extra":true}}"#);
        assert_eq!(
            dead_letters(fx, &orders, 2),
            [(value(13), 0), (value(14), 1)]
        );

        // Reading them as text does not keep the group from writing more.
        publish(&orders, [14]);
        fx.flush();
        assert_eq!(dead_letters(fx, &orders, 3)[2], (value(14), 1));
    });
}

#[test]
fn a_reader_sets_aside_what_does_not_decode_or_without_a_group_reports_it_once() {
    run(|fx| {
        let orders = picky(fx);
        publish(&orders, 12..15);
        let mut member = fx.member(&orders, "g").reader().unwrap();
        assert_eq!(ids(&take(&mut member, 2)), [12, 14]);
        assert_eq!(dead_letters(fx, &orders, 1)[0].1, 0);

        let mut alone = earliest(&orders).reader().unwrap();
        assert_eq!(ids(&alone.poll(10, LONG).unwrap()), [12]);
        assert_fails!(alone.poll(10, LONG), TopicError::Decode { position, .. } if position == at(0, 1));
        assert_eq!(ids(&take(&mut alone, 1)), [14]);
    });
}

#[test]
fn without_a_group_what_does_not_decode_is_a_dead_letter_of_bytes() {
    run(|fx| {
        let orders = picky(fx);
        let sub = orders.subscribe(|_| ()).unwrap();
        publish(&orders, [13, 14]);
        fx.flush();
        let letter = sub.dead_letters().remove(0);
        assert!(
            letter
                .downcast_ref::<Vec<u8>>()
                .unwrap()
                .starts_with(br#"{"id":13"#)
        );
        assert!(letter.error().to_string().contains("unlucky"));
        assert_eq!(fx.broker.stats().delivered, 1);
    });
}
