//! A transactional outbox: each order that commits is billed exactly once, whenever the process dies.
//!
//! An order and its event commit in one SQLite transaction. A relay moves events to a topic on disk,
//! and may repeat some after a crash. The consumer has a database of its own, where it notes each
//! event's id in the transaction that applies it, so a repeat changes nothing.
//!
//! `cargo run --example outbox --features disk` takes 100 orders, in a temporary directory. With
//! `-- DIR ORDERS` it keeps its data: kill it at any moment, and the next run goes on from there.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use rusqlite::{Connection, TransactionBehavior, params};
use serde::{Deserialize, Serialize};
use typebus::{Broker, Event, Key, OnFailure, Start, Topic};

const SHOP: &str = "
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY AUTOINCREMENT, customer TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, event TEXT);";

/// Nothing in `charges` is unique, so an event that was applied twice would show.
const BILLING: &str = "
    CREATE TABLE IF NOT EXISTS applied (event INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS charges (order_id INTEGER, customer TEXT, cents INTEGER);";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct OrderPlaced {
    order: i64,
    customer: String,
    cents: i64,
}

/// An event with its id in the outbox, which is the same each time that it is relayed.
#[derive(Serialize, Deserialize)]
struct Relayed {
    id: i64,
    placed: OrderPlaced,
}

impl Event for Relayed {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.placed.customer.as_str().into())
    }
}

fn open(file: &Path, schema: &str) -> Result<Connection> {
    let db = Connection::open(file)?;
    db.pragma_update(None, "journal_mode", "WAL")?;
    db.busy_timeout(Duration::from_secs(30))?;
    db.execute_batch(schema)?;
    Ok(db)
}

/// Commits the order and its event together, and returns the order's number.
fn place_order(shop: &mut Connection, customer: String, cents: i64) -> Result<i64> {
    let tx = shop.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let insert = "INSERT INTO orders (customer, cents) VALUES (?1, ?2)";
    tx.execute(insert, params![customer, cents])?;
    let order = tx.last_insert_rowid();
    let event = serde_json::to_string(&OrderPlaced {
        order,
        customer,
        cents,
    })?;
    tx.execute("INSERT INTO outbox (event) VALUES (?1)", [event])?;
    tx.commit()?;
    Ok(order)
}

/// Empties the outbox into the topic, and again whenever there is an order, until the shop closes.
fn relay(shop: &Connection, topic: &Topic<Relayed>, ordered: &Receiver<()>) -> Result<()> {
    let mut oldest = shop.prepare("SELECT id, event FROM outbox ORDER BY id LIMIT 500")?;
    loop {
        let rows = oldest.query_and_then([], |row| {
            let placed = serde_json::from_str(&row.get::<_, String>(1)?)?;
            anyhow::Ok(Relayed {
                id: row.get(0)?,
                placed,
            })
        })?;
        let mut events = rows.collect::<Result<Vec<_>>>()?;
        if let Some(last) = events.last().map(|event| event.id) {
            topic.publish_batch(&mut events)?;
            // Only now: a crash before this line repeats the batch, and loses nothing.
            shop.execute("DELETE FROM outbox WHERE id <= ?1", [last])?;
        } else if ordered.recv().is_err() {
            return Ok(());
        }
    }
}

/// Charges the customer, unless this event has been applied already.
fn bill(billing: &mut Connection, Relayed { id, placed }: &Relayed) -> Result<()> {
    let tx = billing.transaction()?;
    if tx.execute("INSERT OR IGNORE INTO applied VALUES (?1)", [id])? == 1 {
        let charge = params![placed.order, placed.customer, placed.cents];
        tx.execute("INSERT INTO charges VALUES (?1, ?2, ?3)", charge)?;
    } else {
        println!("ignored a repeat of event {id}");
    }
    Ok(tx.commit()?)
}

fn rows(db: &Connection, query: &str) -> Result<Vec<(i64, String, i64)>> {
    let mut statement = db.prepare(query)?;
    let rows = statement.query_map([], |row| row.try_into())?;
    Ok(rows.collect::<Result<_, _>>()?)
}

fn main() -> Result<()> {
    let mut args = env::args().skip(1);
    let scratch;
    let dir = match args.next() {
        Some(dir) => PathBuf::from(dir),
        None => {
            scratch = tempfile::tempdir()?;
            scratch.path().to_owned()
        }
    };
    let count: i64 = args.next().map_or(Ok(100), |count| count.parse())?;
    fs::create_dir_all(&dir)?;
    let (shop_file, billing_file) = (dir.join("shop.db"), dir.join("billing.db"));

    let broker = Broker::open(dir.join("topics"))?;
    // The topic holds the only copy of a relayed event, so it must outlast any outage of billing.
    let topic = broker
        .topic::<Relayed>("orders.placed")
        .partitions(4)
        .json();
    let topic = topic.retain_forever().create()?;

    let mut billing = open(&billing_file, BILLING)?;
    let member = topic.consumer().group("billing").start(Start::Earliest);
    let _billing = member
        .on_failure(OnFailure::Stop)
        .subscribe_mut(move |event| bill(&mut billing, event))?;

    let (mut shop, outbox) = (open(&shop_file, SHOP)?, open(&shop_file, SHOP)?);
    let (wake_relay, ordered) = mpsc::sync_channel(1);
    let relay = thread::spawn(move || relay(&outbox, &topic, &ordered));
    for n in 0..count {
        let order = place_order(&mut shop, format!("customer-{}", n % 7), 100 + n % 900)?;
        println!("committed order {order}");
        // If it is full, the relay is about to look anyway.
        let _ = wake_relay.try_send(());
    }
    drop(wake_relay);
    relay.join().expect("the relay does not panic")?;
    broker.shutdown(Duration::from_secs(60))?;

    let orders = rows(&shop, "SELECT * FROM orders ORDER BY id")?;
    let billing = open(&billing_file, BILLING)?;
    let charges = rows(&billing, "SELECT * FROM charges ORDER BY order_id")?;
    ensure!(
        orders == charges,
        "{} orders, but {} charges",
        orders.len(),
        charges.len()
    );
    println!("{} orders, each billed exactly once", orders.len());
    Ok(())
}
