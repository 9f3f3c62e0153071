//! Counts the lines of every regular file under a directory, as `wc -l` does. Links are not followed.
//!
//! `cargo run --release --example line_count -- DIR [DISPATCHER]`

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use typebus::{BusConfig, Event, EventBus, Key};

struct FileFound(PathBuf);
struct Counted {
    extension: String,
    lines: u64,
}
struct Unreadable(PathBuf, io::Error);

impl Event for FileFound {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.as_os_str().as_encoded_bytes().into())
    }
}
impl Event for Counted {}
impl Event for Unreadable {}

fn count(path: &Path) -> io::Result<Counted> {
    let (mut file, mut lines) = (BufReader::with_capacity(64 << 10, File::open(path)?), 0);
    while let block @ [_, ..] = file.fill_buf()? {
        let read = block.len();
        lines += block.iter().filter(|&&byte| byte == b'\n').count() as u64;
        file.consume(read);
    }
    let extension = path.extension().map_or("(none)".into(), |e| {
        e.to_string_lossy().escape_debug().to_string()
    });
    Ok(Counted { extension, lines })
}

/// Publishes the files of one directory, and adds its subdirectories to `pending`.
fn list(bus: &EventBus, directory: &Path, pending: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => pending.push(entry.path()),
            kind if kind.is_file() => bus
                .publish(FileFound(entry.path()))
                .map_err(io::Error::other)?,
            _ => {}
        }
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args_os().skip(1);
    let root = PathBuf::from(args.next().context("usage: line_count DIR [DISPATCHER]")?);
    ensure!(root.is_dir(), "{root:?} is not a directory");
    let dispatcher = args.next().unwrap_or("sharded".into());
    let config: BusConfig =
        serde_json::from_value(serde_json::json!({ "dispatcher": dispatcher.to_string_lossy() }))?;
    let bus = EventBus::from_config(config)?;

    let weak = bus.downgrade();
    let _counter = bus.subscribe::<FileFound>(move |FileFound(path)| {
        match count(path) {
            Ok(counted) => weak.publish(counted)?,
            Err(error) => weak.publish(Unreadable(path.clone(), error))?,
        }
        Ok(())
    });
    let totals = Arc::new(Mutex::new(BTreeMap::<String, (u64, u64)>::new()));
    let adding = totals.clone();
    let _adder = bus.subscribe::<Counted>(move |counted| {
        let mut totals = adding.lock().unwrap();
        let (files, lines) = totals.entry(counted.extension.clone()).or_default();
        (*files, *lines) = (*files + 1, *lines + counted.lines);
    });
    let _reporter = bus.subscribe::<Unreadable>(|Unreadable(path, error)| {
        println!("could not read {path:?}: {error}")
    });

    let mut pending = vec![root];
    while let Some(directory) = pending.pop() {
        if let Err(error) = list(&bus, &directory, &mut pending) {
            bus.publish(Unreadable(directory, error))?;
        }
    }
    bus.shutdown(Duration::MAX)?;
    ensure!(
        bus.dead_letters().is_empty(),
        "the count is incomplete: {:?}",
        bus.dead_letters().drain()
    );

    let totals = totals.lock().unwrap();
    println!("{:>12} {:>8}  extension", "lines", "files");
    for (extension, (files, lines)) in totals.iter() {
        println!("{lines:>12} {files:>8}  {extension}");
    }
    let (files, lines) = totals
        .values()
        .fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
    println!("{lines:>12} {files:>8}  in all");
    Ok(())
}
