//! One price feed on the ring, with a subscriber that must see every quote and one that only wants
//! the latest.

use std::sync::mpsc;
use std::time::Duration;

use typebus::dispatch::{Ring, WaitStrategy};
use typebus::{Event, EventBus, Overflow};

const QUOTES: u64 = 1_000_000;

struct Quote {
    sequence: u64,
    cents: u64,
}
impl Event for Quote {}

fn main() -> anyhow::Result<()> {
    // `WaitStrategy::Spin` is quicker still, given a spare core for each subscriber.
    let bus = EventBus::builder()
        .dispatcher(Ring::new(WaitStrategy::Park))
        .capacity(4096)
        .build()?;

    let (report, reports) = mpsc::channel();
    let (mut expected, mut sum) = (1, 0);
    let book = bus.on::<Quote>().name("book").subscribe_mut(move |quote| {
        anyhow::ensure!(
            quote.sequence == expected,
            "a gap before {}",
            quote.sequence
        );
        (expected, sum) = (expected + 1, sum + quote.cents);
        if quote.sequence == QUOTES {
            report.send(sum / QUOTES)?;
        }
        Ok(())
    })?;

    // A slow screen must never hold up the feed, so it has a queue of one that keeps the newest.
    let screen = bus
        .on::<Quote>()
        .name("screen")
        .capacity(1)
        .overflow(Overflow::DropOldest)
        .subscribe(|quote| {
            std::thread::sleep(Duration::from_millis(1)); // Drawing.
            if quote.sequence == QUOTES {
                println!("screen: closes on the last quote, {} cents", quote.cents);
            }
        })?;

    let feed = bus.publisher();
    for sequence in 1..=QUOTES {
        feed.publish(Quote {
            sequence,
            cents: 10_000 + sequence % 101,
        })?;
    }
    bus.shutdown(Duration::from_secs(30))?;

    let lost = book.stats().dropped + book.stats().failed;
    println!(
        "book: {QUOTES} quotes, {lost} lost, mean {} cents",
        reports.try_recv()?
    );
    println!("screen: skipped {} quotes", screen.stats().dropped);
    Ok(())
}
