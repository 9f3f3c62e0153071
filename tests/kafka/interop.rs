//! Records are plain Kafka records: Kafka's own tools and other producers share our topics.

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use typebus::{Message, Start, TopicError};

use crate::harness::{Cluster, Order, bare, from_start, order, take, tool};
use crate::support::{LONG, Seen};

fn json(order: &Order) -> String {
    serde_json::to_string(order).unwrap()
}

fn send(producer: &BaseProducer, topic: &str, number: u64) {
    let value = json(&order(number));
    producer
        .send(BaseRecord::<(), _>::to(topic).payload(&value))
        .unwrap();
}

#[test]
fn we_read_the_console_producers_json_and_its_keys_land_where_ours_do() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 7);
    let mut sent: Vec<_> = (0..50).map(order).collect();
    sent[0].customer = "Zoë 東京".into();
    let line = |order| {
        format!(
            "from:java\t{}\t{}\n",
            Order::clone(order).customer,
            json(order)
        )
    };
    let options = "--reader-property parse.key=true --reader-property parse.headers=true";
    let input: String = sent.iter().map(line).collect();
    tool(
        "ConsoleProducer",
        &format!("--topic {} {options}", orders.name()),
        &input,
    );

    let mut records = take(&mut from_start(&orders), sent.len());
    records.sort_by_key(|record| record.number);
    let ours = orders.publish_batch(&mut sent.clone()).unwrap();
    for ((record, order), ours) in records.iter().zip(&sent).zip(ours) {
        assert_eq!(record.event(), order);
        assert_eq!(record.key(), Some(order.customer.as_bytes()));
        assert_eq!(record.headers().get_str("from"), Some("java"));
        assert_eq!(record.partition(), ours.partition, "{order:?}");
    }
}

#[test]
fn the_console_consumer_reads_our_key_headers_and_json_and_nothing_else() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    orders.publish(order(1)).unwrap();
    orders
        .publish_message(Message::new(order(2)).header("from", "rust"))
        .unwrap();

    let options = "--partition 0 --offset earliest --max-messages 2 --timeout-ms 60000 \
        --formatter-property print.key=true --formatter-property print.headers=true";
    let printed = tool(
        "consumer.ConsoleConsumer",
        &format!("--topic {} {options}", orders.name()),
        "",
    );
    assert_eq!(
        printed.lines().collect::<Vec<_>>(),
        [
            "NO_HEADERS\tcustomer-1\t{\"customer\":\"customer-1\",\"number\":1}",
            "from:rust\tcustomer-2\t{\"customer\":\"customer-2\",\"number\":2}",
        ]
    );
}

#[test]
fn the_group_tool_shows_our_member_offsets_and_lag() {
    let cluster = Cluster::shared();
    let (orders, group) = (
        cluster.orders(&cluster.broker(), 1),
        cluster.name("billing"),
    );
    orders
        .publish_batch(&mut (0..10).map(order).collect())
        .unwrap();
    let mut reader = orders
        .consumer()
        .group(&group)
        .start(Start::Earliest)
        .reader()
        .unwrap();
    take(&mut reader, 4);
    reader.commit().unwrap();

    let table = tool(
        "consumer.group.ConsumerGroupCommand",
        &format!("--describe --group {group}"),
        "",
    );
    let row = table
        .lines()
        .find(|row| row.starts_with(&group))
        .expect(&table);
    let row: Vec<_> = row.split_whitespace().collect();
    // The partition, the commit, the end and the lag; then the client's name.
    assert_eq!(row[1..6], [orders.name(), "0", "4", "10", "6"], "{table}");
    assert_eq!(row[8], "typebus", "{table}");
}

#[test]
fn batches_in_every_compression_are_read() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    for (batch, codec) in (0..).zip(["gzip", "snappy", "lz4", "zstd"]) {
        let mut config = bare();
        let producer = config
            .set("compression.type", codec)
            .set("linger.ms", "100")
            .create()
            .unwrap();
        (0..100).for_each(|i| send(&producer, orders.name(), 100 * batch + i));
        producer.flush(LONG).unwrap();
    }
    let records = take(&mut from_start(&orders), 400);
    assert!(records.iter().map(|record| record.number).eq(0..400));
}

#[test]
fn a_null_value_is_a_dead_letter_that_stays_null_and_the_next_record_arrives() {
    let cluster = Cluster::shared();
    let (broker, group) = (cluster.broker(), cluster.name("billing"));
    let orders = cluster.orders(&broker, 1);
    let producer: BaseProducer = bare().create().unwrap();
    let headers = OwnedHeaders::new().insert(Header::<&str> {
        key: "empty",
        value: None,
    });
    producer
        .send(
            BaseRecord::<_, ()>::to(orders.name())
                .key("gone")
                .headers(headers),
        )
        .unwrap();
    send(&producer, orders.name(), 1);
    producer.flush(LONG).unwrap();

    let mut alone = from_start(&orders);
    let error = alone.poll(1, LONG).unwrap_err();
    assert!(matches!(error, TopicError::Decode { position, .. } if position.offset == 0));
    assert_eq!(take(&mut alone, 1)[0].number, 1);

    let seen = Seen::new();
    let sink = seen.clone();
    let member = orders.consumer().group(&group).start(Start::Earliest);
    let _billing = member.subscribe(move |r| sink.push(r.number)).unwrap();
    broker.flush(LONG).unwrap();
    assert_eq!(seen.get(), [1]);

    let letters = broker
        .topic::<Value>(format!("{}.{group}.dlq", orders.name()))
        .codec(Nullable);
    let letter = take(&mut from_start(&letters.open().unwrap()), 1).remove(0);
    assert_eq!((letter.key(), &letter.0), (Some(&b"gone"[..]), &None));
    assert_eq!(letter.headers().get("empty"), Some(&[][..]));
}

struct Value(Option<Vec<u8>>);

impl typebus::Event for Value {}

struct Nullable;

impl typebus::Codec<Value> for Nullable {
    fn encode(&self, _: &Value, _: &mut Vec<u8>) -> anyhow::Result<()> {
        anyhow::bail!("it is only read")
    }

    fn decode(&self, bytes: &[u8]) -> anyhow::Result<Value> {
        Ok(Value(Some(bytes.to_vec())))
    }

    fn decode_null(&self) -> anyhow::Result<Value> {
        Ok(Value(None))
    }
}

#[test]
fn offsets_that_transactions_skip_are_no_gap_and_hold_up_neither_flush_nor_lag() {
    let cluster = Cluster::shared();
    let (broker, group) = (cluster.broker(), cluster.name("billing"));
    let orders = cluster.orders(&broker, 1);
    let mut config = bare();
    let producer: BaseProducer = config
        .set("transactional.id", cluster.name("id"))
        .create()
        .unwrap();
    producer.init_transactions(LONG).unwrap();
    // Each takes two offsets, its record's and its marker's. The log ends with three that are empty.
    for (number, keep) in [(0, true), (1, false), (2, true), (3, false)] {
        producer.begin_transaction().unwrap();
        send(&producer, orders.name(), number);
        producer.flush(LONG).unwrap();
        match keep {
            true => producer.commit_transaction(LONG).unwrap(),
            false => producer.abort_transaction(LONG).unwrap(),
        }
    }
    crate::harness::ask_until("the last marker", || orders.offsets().unwrap()[0].end == 8);

    let seen = Seen::new();
    let subscriptions = [orders.consumer(), orders.consumer().group(&group)].map(|consumer| {
        let sink = seen.clone();
        let consumer = consumer.start(Start::Earliest);
        consumer
            .subscribe(move |r| sink.push((r.offset(), r.number)))
            .unwrap()
    });
    broker.flush(LONG).unwrap();
    let mut seen = seen.get();
    seen.sort_unstable();
    assert_eq!(seen, [(0, 0), (0, 0), (4, 2), (4, 2)]);
    assert!(subscriptions.iter().all(|each| each.stats().dropped == 0));
    assert_eq!(orders.lag(&group).unwrap()[0].records, 0);
}
