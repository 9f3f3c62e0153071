//! One program on three stores. Only the config file changes:
//!
//! ```sh
//! cargo run --example scale_out -- examples/scale_out/memory.toml
//! cargo run --example scale_out --features disk -- examples/scale_out/disk.toml
//! tests/kafka/cluster run cargo run --example scale_out --features kafka -- examples/scale_out/kafka.toml
//! ```
//!
//! On Kafka its halves can be separate processes. Add `bill` in several terminals, and they share
//! the partitions; add `publish` in another. `KAFKA_BOOTSTRAP` overrides the file's servers.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use typebus::{Broker, BrokerConfig, Event, Key, Start, Subscription, Topic};

#[derive(Serialize, Deserialize)]
struct OrderPlaced {
    customer: String,
    cents: u64,
}

impl Event for OrderPlaced {
    // One customer's orders share a partition, so they stay in order however many processes bill.
    fn key(&self) -> Option<Key<'_>> {
        Some(self.customer.as_str().into())
    }
}

#[derive(Default)]
struct Takings {
    orders: u64,
    cents: u64,
    partitions: BTreeSet<u32>,
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let (file, publishes, bills) = match &arguments[..] {
        [file] => (file, true, true),
        [file, role] if role == "publish" => (file, true, false),
        [file, role] if role == "bill" => (file, false, true),
        _ => bail!("usage: scale_out CONFIG.toml [publish | bill]"),
    };
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))?;
    let mut config: BrokerConfig = toml::from_str(&text)?;
    if let Ok(servers) = env::var("KAFKA_BOOTSTRAP") {
        config.bootstrap_servers = Some(servers);
    }

    let broker = Broker::from_config(config)?;
    let orders = broker.topic("orders").partitions(6).json().create()?;
    let takings = Arc::default();
    let billing = bills
        .then(|| bill(&orders, Arc::clone(&takings)))
        .transpose()?;
    if publishes {
        publish(&orders)?;
    } else {
        println!("billing; press Enter to stop");
        io::stdin().read_line(&mut String::new())?;
    }
    // Lets this process catch up and commit, then hands its partitions to the others.
    broker.shutdown(Duration::from_secs(30))?;

    if billing.is_some() {
        let Takings {
            orders,
            cents,
            partitions,
        } = &*takings.lock().unwrap();
        println!("billed {orders} orders for {cents} cents, from partitions {partitions:?}");
    }
    Ok(())
}

fn publish(orders: &Topic<OrderPlaced>) -> Result<()> {
    let order = |number: u64| OrderPlaced {
        customer: format!("customer-{}", number % 40),
        cents: 100 + number,
    };
    let positions = orders.publish_batch(&mut (0..1000).map(order).collect())?;
    println!("published {} orders", positions.len());
    Ok(())
}

fn bill(orders: &Topic<OrderPlaced>, takings: Arc<Mutex<Takings>>) -> Result<Subscription> {
    let member = orders.consumer().group("billing").start(Start::Earliest);
    Ok(member.subscribe(move |order| {
        let mut takings = takings.lock().unwrap();
        takings.orders += 1;
        takings.cents += order.cents;
        takings.partitions.insert(order.partition());
    })?)
}
