//! Measures what the process holds. A probe gives `None` where the system does not tell.

use std::alloc::System;
use std::fs;
use std::path::Path;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

pub fn heap_kib() -> Option<u64> {
    // Its counters are read one by one, so a busy thread can make more seem freed than allocated.
    let stats = HEAP.stats();
    Some(
        stats
            .bytes_allocated
            .saturating_sub(stats.bytes_deallocated) as u64
            >> 10,
    )
}

pub fn heap_blocks() -> Option<u64> {
    let stats = HEAP.stats();
    Some(stats.allocations.saturating_sub(stats.deallocations) as u64)
}

pub fn resident_kib() -> Option<u64> {
    status("VmRSS:")
}

pub fn threads() -> Option<u64> {
    status("Threads:")
}

pub fn open_files() -> Option<u64> {
    Some(fs::read_dir(proc_self()?.join("fd")).ok()?.count() as u64)
}

/// Retention may remove a file meanwhile, which then counts as nothing.
pub fn bytes_under(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|it| bytes_under(&it.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

fn status(field: &str) -> Option<u64> {
    let status = fs::read_to_string(proc_self()?.join("status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    line.split_whitespace().next()?.parse().ok()
}

fn proc_self() -> Option<&'static Path> {
    cfg!(target_os = "linux").then(|| Path::new("/proc/self"))
}
