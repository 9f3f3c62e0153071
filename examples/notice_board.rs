//! Six subscribers on two topics. One is slow, one stumbles, one breaks and one leaves early, and
//! none of them costs the others anything.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use typebus::{Broker, Record};

/// What one subscriber has received.
#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<Vec<String>>>);

impl Inbox {
    fn add(&self, notice: &Record<String>) {
        let line = format!("{}#{} {}", notice.topic(), notice.offset(), notice.event());
        self.0.lock().unwrap().push(line);
    }
}

fn main() -> Result<()> {
    let broker = Broker::in_memory();
    let orders = broker.topic::<String>("orders").create()?;
    let payments = broker.topic::<String>("payments").create()?;
    let names = ["email", "analytics", "audit", "fragile", "trial", "ledger"];
    let inboxes = names.map(|_| Inbox::default());
    let [email, analytics, audit, fragile, trial, ledger] = inboxes.clone();

    let third_mailed = Arc::new(OnceLock::new());
    let mailed = third_mailed.clone();
    let _email = orders.subscribe(move |order| {
        email.add(order);
        if order.offset() == 2 {
            mailed.get_or_init(|| ());
        }
    })?;

    let _analytics = orders.subscribe(move |order| {
        third_mailed.wait();
        analytics.add(order);
    })?;

    let stumbles = AtomicU32::new(0);
    let _audit = orders.subscribe(move |order| {
        let stumbles = order.offset() == 1 && stumbles.fetch_add(1, Ordering::Relaxed) < 2;
        ensure!(!stumbles, "the archive is busy");
        audit.add(order);
        Ok(())
    })?;

    let fragile = orders.consumer().name("fragile").subscribe(move |order| {
        ensure!(order.offset() != 2, "cannot parse it");
        fragile.add(order);
        Ok(())
    })?;

    let trial = orders.subscribe(move |order| trial.add(order))?;
    let _ledger = payments.subscribe(move |payment| ledger.add(payment))?;

    orders.publish("a lamp".into())?;
    drop(trial);
    orders.publish("a desk".into())?;
    orders.publish("a chair".into())?;
    payments.publish("12.50 for the lamp".into())?;
    broker.shutdown(Duration::from_secs(10))?;

    for (name, inbox) in names.iter().zip(inboxes) {
        println!("{name:<9} {}", inbox.0.lock().unwrap().join(", "));
    }
    for letter in fragile.dead_letters() {
        let (who, tries, why) = (letter.subscriber(), letter.attempts(), letter.error());
        let notice = letter
            .downcast_ref::<String>()
            .expect("the topic holds text");
        println!("dead letter: {who} gave up on {notice:?} after {tries} attempts: {why}");
    }
    Ok(())
}
