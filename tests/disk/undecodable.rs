//! A record that does not decode must not upset the consumer that meets it.

use typebus::Topic;
use typebus::dispatch::Manual;

use crate::suite::{Fixture, earliest, run};
use crate::support::LONG;

/// A topic whose last partition, this one, holds the values.
fn text(fx: &Fixture, partition: u32, values: &[&[u8]]) -> Topic<Vec<u8>> {
    let topic = fx.broker.topic("text").partitions(partition + 1);
    let topic = topic.codec(Utf8).create().unwrap();
    for value in values {
        topic.publish_to(partition, value.to_vec()).unwrap();
    }
    topic
}

/// Writes anything, and reads only UTF-8.
struct Utf8;

impl typebus::Codec<Vec<u8>> for Utf8 {
    fn encode(&self, event: &Vec<u8>, out: &mut Vec<u8>) -> anyhow::Result<()> {
        out.extend(event);
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
        Ok(str::from_utf8(bytes)?.into())
    }
}

#[test]
fn a_reader_keeps_the_partition_of_the_records_that_follow_it() {
    run(|fx| {
        let topic = text(fx, 1, &[b"before", b"\xff", b"after"]);
        let mut first = fx.member(&topic, "g").reader().unwrap();
        assert_eq!(first.poll(10, LONG).unwrap().len(), 1);
        first.commit().unwrap();
        assert_eq!(first.poll(10, LONG).unwrap()[0].offset(), 2);

        let second = fx.member(&topic, "g").reader().unwrap();
        assert!(second.assignment().is_empty());
        first.commit().unwrap();
        assert_eq!(second.assignment(), [1]);
    });
}

#[test]
fn a_run_of_them_does_not_keep_a_shared_thread() {
    run(|fx| {
        let (topic, pump) = (text(fx, 0, &[&b"\xff"[..]; 5]), Manual::new());
        let consumer = earliest(&topic).dispatcher(pump.clone());
        let sub = consumer.subscribe(|_| ()).unwrap();
        let (handled, failed) = (pump.pump(2), sub.stats().failed);
        sub.cancel();
        pump.pump(usize::MAX);
        assert_eq!((handled, failed), (2, 2));
    });
}
