//! A bank whose only state is a topic on disk. Its balances are rebuilt after every restart.
//!
//! `cargo run --example event_sourcing --features disk` restarts once, in a temporary directory.
//! Add `-- DIR` to keep the data, and each run goes on from the last.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use typebus::{Broker, Event, Key, Start, Topic};

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Movement {
    account: String,
    cents: i64,
}

impl Event for Movement {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.account.as_str().into())
    }
}

struct Bank {
    ledger: Topic<Movement>,
    balances: BTreeMap<String, i64>,
}

impl Bank {
    fn open(dir: &Path) -> Result<Self> {
        let broker = Broker::open(dir)?;
        for repair in broker.repairs() {
            println!("after a crash: {repair}");
        }
        // The log is the state, so the default retention of seven days will not do.
        let ledger = broker.topic("ledger").json().retain_forever().create()?;
        let mut reader = ledger.consumer().start(Start::Earliest).reader()?;
        let balances = BTreeMap::new();
        let (mut bank, mut replayed) = (Self { ledger, balances }, 0);
        loop {
            let records = reader.poll(1_000, Duration::ZERO)?;
            if records.is_empty() {
                println!("replayed {replayed} events: {:?}", bank.balances);
                return Ok(bank);
            }
            replayed += records.len();
            records.iter().for_each(|record| bank.apply(record));
        }
    }

    /// Checks the command, stores the event, and only then changes the state.
    fn transact(&mut self, account: &str, cents: i64) -> Result<()> {
        let balance = self.balances.get(account).copied().unwrap_or(0);
        ensure!(balance + cents >= 0, "{account} has only {balance} cents");
        let account = account.to_owned();
        let movement = Movement { account, cents };
        let position = self.ledger.publish(movement.clone())?;
        println!("  stored at offset {}: {movement:?}", position.offset);
        self.apply(&movement);
        Ok(())
    }

    fn apply(&mut self, movement: &Movement) {
        *self.balances.entry(movement.account.clone()).or_default() += movement.cents;
    }
}

fn main() -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let dir = std::env::args_os().nth(1).map(PathBuf::from);
    let dir = dir.as_deref().unwrap_or(temporary.path());

    let mut bank = Bank::open(dir)?;
    bank.transact("savings", 10_000)?;
    bank.transact("current", 2_500)?;
    bank.transact("savings", -4_000)?;
    let before = bank.balances.clone();
    drop(bank);

    println!("restarting");
    let mut bank = Bank::open(dir)?;
    assert_eq!(bank.balances, before);
    if let Err(refusal) = bank.transact("current", -1_000_000) {
        println!("  refused: {refusal}");
    }
    bank.transact("current", -500)
}
