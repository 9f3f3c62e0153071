//! Two groups on one topic: a member joins, a group lags, and a replay rebuilds lost state.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use typebus::{Broker, Event, Key, Start, Subscription, Topic};

const PATIENCE: Duration = Duration::from_secs(10);

struct Deposit {
    account: &'static str,
    cents: u64,
}

impl Event for Deposit {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.account.into())
    }
}

/// Balances, and which member last served each partition.
#[derive(Default)]
struct Books {
    balances: BTreeMap<&'static str, u64>,
    served_by: BTreeMap<u32, &'static str>,
}

fn join(
    deposits: &Topic<Deposit>,
    name: &'static str,
    books: &Arc<Mutex<Books>>,
) -> Result<Subscription> {
    let books = books.clone();
    let member = deposits.consumer().group("balances").name(name);
    Ok(member.subscribe(move |deposit| {
        let mut books = books.lock().unwrap();
        *books.balances.entry(deposit.account).or_default() += deposit.cents;
        books.served_by.insert(deposit.partition(), name);
    })?)
}

fn pay_everyone(deposits: &Topic<Deposit>, cents: u64) -> Result<()> {
    let accounts = ["ada", "bo", "cy", "di", "eve", "flo", "gus", "hal"];
    let mut batch = accounts.map(|account| Deposit { account, cents }).into();
    deposits.publish_batch(&mut batch)?;
    Ok(())
}

fn print_lag(deposits: &Topic<Deposit>) -> Result<()> {
    for group in deposits.groups()? {
        let lag: Vec<_> = deposits.lag(&group)?.iter().map(|l| l.records).collect();
        println!("  lag of {group}: {lag:?}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let broker = Broker::in_memory();
    let deposits = broker.topic::<Deposit>("deposits").partitions(4).create()?;
    let books = Arc::new(Mutex::new(Books::default()));
    let mut audit = deposits.consumer().group("audit").reader()?;

    let first = join(&deposits, "first", &books)?;
    pay_everyone(&deposits, 100)?;
    broker.flush(PATIENCE)?;
    println!("one member: {:?}", books.lock().unwrap().served_by);

    let second = join(&deposits, "second", &books)?;
    pay_everyone(&deposits, 25)?;
    broker.flush(PATIENCE)?;
    println!("two members: {:?}", books.lock().unwrap().served_by);
    print_lag(&deposits)?;

    let records = audit.poll(100, PATIENCE)?;
    audit.commit()?;
    println!("audit reads its own {} records", records.len());
    print_lag(&deposits)?;

    first.join(PATIENCE)?;
    second.join(PATIENCE)?;
    deposits.reset_group("balances", Start::Earliest)?;
    let rebuilt = Arc::default();
    let _third = join(&deposits, "third", &rebuilt)?;
    broker.shutdown(PATIENCE)?;

    let (books, rebuilt) = (books.lock().unwrap(), rebuilt.lock().unwrap());
    ensure!(rebuilt.balances == books.balances, "the replay differs");
    println!("rebuilt by replay: {:?}", rebuilt.balances);
    Ok(())
}
