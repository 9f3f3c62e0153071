//! What the process holds between rounds. It must stay near its highest level during warm-up, and
//! be given back at the end.

use std::path::Path;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Result, bail};

use crate::{alarm, probes};

/// A thread that has finished its work gets this many naps to end, and to free what it holds.
const NAPS: u32 = 1000;
const NAP: Duration = Duration::from_millis(10);

/// The most that typebus keeps for reuse once every bus has gone: 512 chunks of 8 KiB, 512 of 256
/// bytes, and 16 buffers of up to 4,096 items.
const SPARE_KIB: u64 = 512 * 8 + 512 / 4 + 16 * 4096 * ITEM_BYTES / 1024;
const SPARE_BLOCKS: u64 = 512 + 512 + 16;
const ITEM_BYTES: u64 = 64;

pub struct Resources(Vec<Gauge>);

struct Gauge {
    name: &'static str,
    probe: Box<dyn Fn() -> Option<u64>>,
    /// How far it may rise above `warm`.
    slack: u64,
    /// How far `after` may be above `before`.
    residue: Option<u64>,
    levels: Levels,
}

#[derive(Default)]
struct Levels {
    /// With no bus or broker yet.
    before: u64,
    first: Option<u64>,
    warm: u64,
    last: u64,
    peak: u64,
    /// With every bus and broker gone.
    after: u64,
}

impl Resources {
    /// Leaves out what cannot be measured on this system.
    pub fn new(dir: &Path) -> Self {
        let dir = dir.to_owned();
        let disk_kib = move || Some(probes::bytes_under(&dir) >> 10);
        let gauges = [
            // The spares fill as rare backlogs occur, so the heap creeps up to a bound.
            Gauge::new(
                "heap KiB",
                probes::heap_kib,
                12 << 10,
                Some(SPARE_KIB + 256),
            ),
            Gauge::new(
                "heap blocks",
                probes::heap_blocks,
                32 << 10,
                Some(SPARE_BLOCKS + 256),
            ),
            // The allocator keeps freed memory, for each thread.
            Gauge::new("resident KiB", probes::resident_kib, 64 << 10, None),
            Gauge::new("threads", probes::threads, 0, Some(0)),
            // These two vary with the backlog that the readers leave.
            Gauge::new("open files", probes::open_files, 32, Some(0)),
            Gauge::new("disk KiB", disk_kib, 2 << 10, None),
        ];
        Self(gauges.into_iter().flatten().collect())
    }

    pub fn warm_up(&mut self) {
        for gauge in &mut self.0 {
            gauge.record(gauge.read());
            gauge.levels.warm = gauge.levels.peak;
        }
    }

    pub fn check_flat(&mut self) -> Result<()> {
        for gauge in &mut self.0 {
            gauge.record(gauge.settle(gauge.levels.warm, gauge.slack)?);
        }
        Ok(())
    }

    pub fn check_released(&mut self) -> Result<()> {
        for gauge in &mut self.0 {
            gauge.levels.after = match gauge.residue {
                Some(residue) => gauge.settle(gauge.levels.before, residue)?,
                None => gauge.read(),
            };
        }
        Ok(())
    }

    pub fn print_table(&self) {
        let heads = ["before", "first", "warm", "last", "peak", "limit", "after"];
        let heads = heads.map(|head| format!("{head:>9}"));
        println!("\n{:<14}{}", "resource", heads.concat());
        for gauge in &self.0 {
            let at = &gauge.levels;
            let (first, limit) = (at.first.unwrap_or_default(), at.warm + gauge.slack);
            let row = [at.before, first, at.warm, at.last, at.peak, limit, at.after];
            let row = row.map(|level| format!("{level:>9}"));
            println!("{:<14}{}", gauge.name, row.concat());
        }
    }
}

impl Gauge {
    fn new(
        name: &'static str,
        probe: impl Fn() -> Option<u64> + 'static,
        slack: u64,
        residue: Option<u64>,
    ) -> Option<Self> {
        let levels = Levels {
            before: probe()?,
            ..Levels::default()
        };
        Some(Self {
            name,
            probe: Box::new(probe),
            slack,
            residue,
            levels,
        })
    }

    fn read(&self) -> u64 {
        (self.probe)().unwrap_or_else(|| panic!("{} can no longer be measured", self.name))
    }

    /// Waits for it to be at most `slack` above `base`, and returns its level.
    fn settle(&self, base: u64, slack: u64) -> Result<u64> {
        for _ in 0..NAPS {
            let level = self.read();
            if level <= base + slack {
                return Ok(level);
            }
            alarm::progress();
            thread::sleep(NAP);
        }
        let (name, level) = (self.name, self.read());
        bail!("a leak: {name} grew from {base} to {level}, and the slack is {slack}")
    }

    fn record(&mut self, level: u64) {
        let levels = &mut self.levels;
        levels.first.get_or_insert(level);
        (levels.last, levels.peak) = (level, levels.peak.max(level));
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |gauge: &Gauge| format!("{} {}", gauge.levels.last, gauge.name);
        f.write_str(&self.0.iter().map(show).collect::<Vec<_>>().join(", "))
    }
}
