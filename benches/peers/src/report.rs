//! The tables and the chart of `docs/performance.md`.

use std::fmt::Write;
use std::fs;

use anyhow::Context;

use crate::race::{Line, Score};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/performance.md");
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/performance.svg");
/// The sections whose rivals are other libraries, and so belong in the chart.
const CHARTED: [&str; 4] = ["inline", "queued", "ring", "round-trip"];

/// Less than this is what a measurement itself uses, and is not shown.
const BUSY_WHEN_IDLE: f64 = 0.1;

fn show(score: &Score) -> String {
    let time = match score.nanos {
        nanos if nanos < 100.0 => format!("{nanos:.1} ns"),
        nanos if nanos < 1e4 => format!("{nanos:.0} ns"),
        nanos if nanos < 1e7 => format!("{:.0} µs", nanos / 1e3),
        nanos => format!("{:.0} ms", nanos / 1e6),
    };
    match score.idle {
        Some(cores) if cores >= BUSY_WHEN_IDLE => format!("{time} ({cores:.1} cores when idle)"),
        _ => time,
    }
}

pub fn table(lines: &[Line]) -> String {
    let mut table =
        "| Work | typebus | Against | Ratio | Others |\n|---|---|---|---|---|\n".to_owned();
    let named = |score: &Score| format!("{} {}", score.name, show(score));
    for line in lines {
        let ratio = line
            .ratio
            .map_or(String::new(), |ratio| format!("{ratio:.2}"));
        let rival = line.rival.as_ref().map_or(String::new(), named);
        let others = Vec::from_iter(line.others.iter().map(named)).join("; ");
        let (name, ours) = (&line.name, show(&line.ours));
        let _ = writeln!(table, "| {name} | {ours} | {rival} | {ratio} | {others} |");
    }
    table
}

/// What only the terminal shows: each run's ratio, and the lines that are over their targets.
pub fn remarks(lines: &[Line]) -> String {
    let mut remarks = String::new();
    for Line {
        name,
        target,
        ratio,
        runs,
        ..
    } in lines
    {
        if !runs.is_empty() {
            let _ = writeln!(remarks, "{name}: each run's ratio {runs:.2?}");
        }
        if let Some((ratio, target)) = ratio.zip(*target).filter(|(ratio, target)| ratio > target) {
            let _ = writeln!(
                remarks,
                "{name}: {ratio:.2} MISSES its target of {target:.2}"
            );
        }
    }
    remarks
}

/// Where the page keeps a section's table.
fn span(page: &str, section: &str) -> anyhow::Result<std::ops::Range<usize>> {
    let opening = format!("<!-- race: {section} -->\n");
    let start = page
        .find(&opening)
        .with_context(|| format!("{PAGE} has no {opening}"))?
        + opening.len();
    Ok(start
        ..start
            + page[start..]
                .find("<!-- end -->")
                .context("a table has no end")?)
}

pub fn write(section: &str, table: &str) -> anyhow::Result<()> {
    let mut page = fs::read_to_string(PAGE)?;
    page.replace_range(span(&page, section)?, table);
    Ok(fs::write(PAGE, page)?)
}

/// Draws the ratios that the page holds, so that the two cannot disagree.
pub fn write_chart() -> anyhow::Result<()> {
    let page = fs::read_to_string(PAGE)?;
    let mut bars = Vec::new();
    for section in CHARTED {
        for row in page[span(&page, section)?].lines().skip(2) {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            let rival = cells[3]
                .split(|c: char| c.is_ascii_whitespace())
                .take_while(|word| word.parse::<f64>().is_err());
            let rival = rival.collect::<Vec<_>>().join(" ");
            if let Ok(ratio) = cells[4].parse::<f64>()
                && !rival.starts_with("typebus")
                && !rival.starts_with("a bare")
            {
                bars.push((format!("{} / {rival}", cells[1].replace('`', "")), ratio));
            }
        }
    }
    let (left, row, height) = (470.0, 22, bars.len() * 22 + 70);
    let unit = 330.0 / bars.iter().map(|bar| bar.1).fold(1.25, f64::max);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='860' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='430' y='22' text-anchor='middle' font-size='14'>Time of typebus as a multiple of its rival's (shorter is faster)</text>\n"
    );
    for (index, (label, ratio)) in bars.iter().enumerate() {
        let (y, width) = (40 + index * row, ratio * unit);
        let colour = if *ratio <= 1.0 { "#2a7ab0" } else { "#d07a20" };
        let label = label.replace('&', "&amp;").replace('<', "&lt;");
        let _ = writeln!(
            svg,
            "<text x='{}' y='{}' text-anchor='end'>{label}</text><rect x='{left}' y='{y}' width='{width:.0}' height='16' fill='{colour}'/>\
             <text x='{:.0}' y='{1}'>{ratio:.2}</text>",
            left - 8.0,
            y + 12,
            // Past the dashed line, if that would cross the figure.
            left + 6.0
                + if (unit - 36.0..unit).contains(&width) {
                    unit
                } else {
                    width
                },
        );
    }
    let (even, bottom) = (left + unit, height - 26);
    let _ = writeln!(
        svg,
        "<line x1='{even:.0}' x2='{even:.0}' y1='34' y2='{bottom}' stroke='#555' stroke-dasharray='3'/>\
         <text x='{even:.0}' y='{}' text-anchor='middle'>as fast as the rival</text>\n</svg>",
        bottom + 14,
    );
    Ok(fs::write(CHART, svg)?)
}
