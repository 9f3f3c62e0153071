//! Prints a store's topics, sizes, groups, lag and last records. It only reads, so the store's
//! owner may be running.
//!
//! `cargo run --example inspect --features disk -- DIR [--verify]`
//!
//! With no directory it makes a small store, and inspects that while it is still open.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use typebus::{Broker, DiskDir, Position, Start, StoredRecord};

/// How many records of each partition are shown, and how many bytes of a key or value.
const LAST: u64 = 3;
const PREVIEW: usize = 80;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = (|| match &args[..] {
        [] => demonstrate(),
        [dir] if !dir.to_string_lossy().starts_with('-') => inspect(dir.as_ref()),
        [dir, flag] if flag == "--verify" => verify(dir.as_ref()),
        _ => bail!("usage: inspect DIR [--verify]"),
    })();
    if let Err(error) = outcome {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn inspect(dir: &Path) -> Result<()> {
    let (dir, mut out) = (DiskDir::open(dir)?, io::stdout().lock());
    let topics = dir.topics()?;
    writeln!(out, "topics: {}", topics.len())?;
    for topic in topics {
        let bytes: u64 = topic.partitions.iter().map(|it| it.bytes).sum();
        writeln!(out, "topic {}: {bytes} bytes", topic.name)?;
        for (partition, stored) in (0..).zip(&topic.partitions) {
            writeln!(
                out,
                "  partition {partition}: offsets {:?}, {} bytes, segments: {}",
                stored.offsets, stored.bytes, stored.segments
            )?;
            let offset = stored.offsets.end.saturating_sub(LAST);
            for record in dir.read(&topic.name, Position { partition, offset }, LAST as usize)? {
                writeln!(out, "    {}", describe(&record))?;
            }
        }
        for group in &topic.groups {
            let (name, lag) = (group.name.escape_debug(), group.lag.iter().sum::<u64>());
            writeln!(out, "  group {name}: at {:?}, lag {lag}", group.committed)?;
        }
    }
    Ok(())
}

fn describe(record: &StoredRecord) -> String {
    let key = record.key.as_deref().map(preview);
    let key = key.map_or(String::new(), |key| format!("key {key}: "));
    format!(
        "{}  {key}{}",
        record.position.offset,
        preview(&record.value)
    )
}

/// Text as it is, and anything else escaped, so that no record can steer the terminal.
fn preview(bytes: &[u8]) -> String {
    let shown = &bytes[..bytes.len().min(PREVIEW)];
    let text = match str::from_utf8(shown) {
        Ok(text) if !text.contains(char::is_control) => text.to_owned(),
        _ => shown.escape_ascii().to_string(),
    };
    if shown.len() < bytes.len() {
        return format!("{text}... ({} bytes)", bytes.len());
    }
    text
}

fn verify(dir: &Path) -> Result<()> {
    let damaged = DiskDir::open(dir)?.verify()?;
    damaged.iter().for_each(|damage| println!("{damage}"));
    ensure!(damaged.is_empty(), "damaged files: {}", damaged.len());
    println!("no damage");
    Ok(())
}

fn demonstrate() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let broker = Broker::open(&dir)?;
    let orders = broker
        .topic::<String>("orders")
        .raw()
        .partitions(2)
        .create()?;
    for order in 1..=9 {
        orders.publish(format!("order {order}"))?;
        if order == 5 {
            orders.reset_group("billing", Start::Latest)?;
        }
    }
    inspect(dir.path())
}
