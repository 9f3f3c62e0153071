//! Copies every topic of a directory to Kafka, with its groups' commits:
//!
//! ```sh
//! cargo run --example disk_to_kafka --features disk,kafka -- DIRECTORY KAFKA_CONFIG.toml
//! ```
//!
//! The program that owns the directory must be stopped. If a copy fails, delete that topic from
//! Kafka and name the topics that are left as further arguments.

use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, bail, ensure};
use typebus::{Broker, Message, Position, Start};

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [directory, config, names @ ..] = &arguments[..] else {
        bail!("usage: disk_to_kafka DIRECTORY KAFKA_CONFIG.toml [TOPIC...]");
    };
    ensure!(fs::exists(directory)?, "there is no {directory:?}");
    let disk = Broker::open(directory)?;
    let kafka = Broker::from_config(toml::from_str(&fs::read_to_string(config)?)?)?;
    let names = if names.is_empty() {
        &disk.topics()?
    } else {
        names
    };
    for name in names {
        println!("{name}: {} records", copy(name, &disk, &kafka)?);
    }
    Ok(())
}

/// Copies the records as bytes, so it needs no event type, and returns their number.
pub fn copy(name: &str, disk: &Broker, kafka: &Broker) -> Result<u64> {
    let from = disk.topic::<Vec<u8>>(name).raw().open()?;
    let to = kafka.topic::<Vec<u8>>(name).partitions(from.partitions());
    let to = to.retain_forever().raw().create()?;
    let is_new = to.offsets()?.iter().all(|kept| kept.end == 0);
    ensure!(is_new, "{name} already has records on Kafka");

    let kept = from.offsets()?;
    let total: u64 = kept.iter().map(|kept| kept.end - kept.start).sum();
    let (mut reader, mut copied) = (from.consumer().start(Start::Earliest).reader()?, 0);
    while copied < total {
        let mut batch = Vec::new();
        for record in reader.poll(1000, Duration::from_secs(10))? {
            let message = Message::new(record.to_vec()).partition(record.partition());
            let message = message.headers(record.headers().clone());
            batch.push(match record.key() {
                Some(key) => message.key(key),
                None => message,
            });
        }
        ensure!(!batch.is_empty(), "{name} lost records while it was copied");
        copied += to.publish_messages(&mut batch)?.len() as u64;
    }

    // Kafka's offsets start at 0, so each commit moves down by what retention had removed.
    for group in from.groups()? {
        for (lag, kept) in from.lag(&group)?.iter().zip(&kept) {
            let (partition, offset) = (lag.partition, lag.committed.saturating_sub(kept.start));
            to.reset_group(&group, Start::At(Position { partition, offset }))?;
        }
    }
    Ok(total)
}
