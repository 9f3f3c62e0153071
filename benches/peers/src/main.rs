//! Races typebus against its peers.
//!
//! `cargo run --release -- [--quick] [--write] [WORD...]` runs the rows whose section or name has one of
//! the words, or all. `--quick` only checks the checksums. `--write` updates those sections of
//! `docs/performance.md`.

mod cliffs;
mod disk;
mod inline;
mod java;
mod latency;
mod queued;
mod race;
mod report;
mod topics;
mod work;

use race::Section;

fn sections() -> Vec<Section> {
    vec![
        inline::section(),
        queued::section(),
        queued::ring_section(),
        latency::round_trip_section(),
        latency::trickle_section(),
        cliffs::section(),
        cliffs::scaling_section(),
        disk::section(),
        topics::section(),
    ]
}

fn main() -> anyhow::Result<()> {
    let (flags, words): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|arg| arg.starts_with("--"));
    if let Some(unknown) = flags
        .iter()
        .find(|flag| !["--quick", "--write"].contains(&flag.as_str()))
    {
        anyhow::bail!("unknown option {unknown:?}; expected --quick or --write");
    }
    let [quick, write] = ["--quick", "--write"].map(|flag| flags.iter().any(|given| given == flag));
    anyhow::ensure!(!(quick && write), "--quick measures nothing worth writing");
    let is_chosen = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));

    let mut ran = 0;
    for Section { name, rows } in sections() {
        let whole = is_chosen(name);
        let rows = rows
            .into_iter()
            .filter(|row| whole || (!write && is_chosen(&row.name)));
        let lines: Vec<_> = rows.flat_map(|row| row.run(quick)).collect();
        if lines.is_empty() {
            continue;
        }
        ran += lines.len();
        let table = report::table(&lines);
        println!("{name}\n\n{table}");
        if write {
            report::write(name, &table)?;
        }
    }
    anyhow::ensure!(ran > 0, "no section or row matches {words:?}");
    if write {
        report::write_chart()?;
    }
    Ok(())
}
