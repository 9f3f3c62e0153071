//! The name of everything in a store's directory. A name that is not ours is left alone.

use std::path::{Path, PathBuf};

pub(super) const MARKER: &str = "typebus.store";
pub(super) const LOCK: &str = "typebus.lock";
/// A topic is built here and then renamed, so it appears whole or not at all.
pub(super) const NEW_TOPIC: &str = "new.tmp";
/// A topic is renamed to this and then removed, so it disappears in one step.
pub(super) const OLD_TOPIC: &str = "old.tmp";
pub(super) const SETTINGS: &str = "settings";

/// Begins the name of the file in which macOS archives the attributes of another.
pub(super) const MACOS_METADATA: &str = "._";

/// The longest name, 249, and this suffix come to the 255 bytes that file systems allow.
const TOPIC: &str = ".topic";
const GROUP: &str = ".group";
const SEGMENT: &str = ".log";
const INDEX: &str = ".index";

/// Whether a directory that holds this entry may still become a new store.
pub(super) fn is_harmless(name: &str) -> bool {
    let ours = name == LOCK || Path::new(name) == draft(Path::new(MARKER));
    ours || ["lost+found", ".DS_Store"].contains(&name) || name.starts_with(MACOS_METADATA)
}

pub(super) fn draft(path: &Path) -> PathBuf {
    path.with_extension("tmp")
}

/// Where salvage keeps its `n`th copy of a damaged file.
pub(super) fn kept(path: &Path, n: u32) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".damaged-{n}"));
    name.into()
}

pub(super) fn topic(root: &Path, name: &str) -> PathBuf {
    root.join(format!("{name}{TOPIC}"))
}

pub(super) fn partition(topic: &Path, partition: u32) -> PathBuf {
    topic.join(partition.to_string())
}

/// Groups are numbered, because two names may differ only by case and a file system may not.
pub(super) fn group(topic: &Path, number: u64) -> PathBuf {
    topic.join(format!("{number}{GROUP}"))
}

pub(super) fn segment(partition: &Path, base: u64) -> PathBuf {
    partition.join(format!("{base:020}{SEGMENT}"))
}

pub(super) fn index(partition: &Path, base: u64) -> PathBuf {
    partition.join(format!("{base:020}{INDEX}"))
}

pub(super) fn topics(entries: &[String]) -> Vec<String> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let names = entries.iter().filter_map(|entry| entry.strip_suffix(TOPIC));
    let names = names.filter(|name| !name.is_empty() && name.bytes().all(allowed));
    let mut names: Vec<_> = names.map(str::to_owned).collect();
    names.sort_unstable();
    names
}

pub(super) fn partitions(entries: &[String]) -> Vec<u64> {
    numbered(entries, 1, "")
}

pub(super) fn groups(entries: &[String]) -> Vec<u64> {
    numbered(entries, 1, GROUP)
}

pub(super) fn segments(entries: &[String]) -> Vec<u64> {
    numbered(entries, 20, SEGMENT)
}

pub(super) fn indexes(entries: &[String]) -> Vec<u64> {
    numbered(entries, 20, INDEX)
}

/// Ascending. Only the spelling that we write counts, so that no two entries share a number.
fn numbered(entries: &[String], width: usize, suffix: &str) -> Vec<u64> {
    let number = |entry: &String| {
        let digits = entry.strip_suffix(suffix)?;
        let number = u64::try_from(digits.parse::<i64>().ok()?).ok()?;
        let canonical = number.checked_ilog10().map_or(1, |log| log as usize + 1);
        (digits.len() == canonical.max(width) && !digits.starts_with(['+', '-'])).then_some(number)
    };
    let mut numbers: Vec<_> = entries.iter().filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}
