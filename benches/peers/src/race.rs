//! Running contenders in turns, and reducing their laps to medians.

use std::time::{Duration, Instant};

use cpu_time::{ProcessTime, ThreadTime};

const ROUNDS: usize = 15;

/// One table of the report.
pub struct Section {
    pub name: &'static str,
    pub rows: Vec<Row>,
}

/// One piece of work. The first contender is ours.
pub struct Row {
    pub name: String,
    /// Our time as a multiple of the fastest rival's, at most.
    target: Option<f64>,
    contenders: Vec<Contender>,
}

struct Contender {
    name: String,
    is_rival: bool,
    run: Box<dyn FnMut(&mut Lap)>,
}

impl Row {
    pub fn new(
        name: impl Into<String>,
        target: Option<f64>,
        ours: impl FnMut(&mut Lap) + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            target,
            contenders: Vec::new(),
        }
        .also("typebus", ours)
    }

    /// Adds a contender that the ratio may be taken against. The fastest of these is.
    pub fn rival(mut self, name: &str, run: impl FnMut(&mut Lap) + 'static) -> Self {
        self.contenders.push(Contender {
            name: name.into(),
            is_rival: true,
            run: Box::new(run),
        });
        self
    }

    /// Adds a contender that is only shown. It may record nothing, if it cannot run here.
    pub fn also(mut self, name: &str, run: impl FnMut(&mut Lap) + 'static) -> Self {
        self.contenders.push(Contender {
            name: name.into(),
            is_rival: false,
            run: Box::new(run),
        });
        self
    }

    /// One line for each figure that the laps record.
    pub fn run(&mut self, quick: bool) -> Vec<Line> {
        let count = self.contenders.len();
        let mut laps: Vec<Vec<Lap>> = (0..count).map(|_| Vec::new()).collect();
        for round in 0..=if quick { 0 } else { ROUNDS } {
            // Who goes first moves on each round.
            for index in (0..count).map(|turn| (turn + round) % count) {
                let mut lap = Lap {
                    quick,
                    measures_idle: round == 0 && !quick,
                    figures: Vec::new(),
                    idle: None,
                };
                (self.contenders[index].run)(&mut lap);
                laps[index].push(lap);
            }
        }
        (0..laps[0][0].figures.len())
            .map(|figure| self.line(&laps, figure, usize::from(!quick)))
            .collect()
    }

    fn line(&self, laps: &[Vec<Lap>], figure: usize, warm_ups: usize) -> Line {
        let series = |index: usize| {
            laps[index][warm_ups..]
                .iter()
                .filter_map(move |lap| Some(lap.figures.get(figure)?.1))
        };
        let score = |index: usize| {
            let name = self.contenders[index].name.clone();
            Some(Score {
                name,
                nanos: median(series(index))?,
                idle: laps[index][0].idle,
            })
        };
        let rivals = (1..laps.len()).filter(|&index| self.contenders[index].is_rival);
        let rivals = rivals.filter_map(|index| Some((index, median(series(index))?)));
        let fastest = rivals
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(index, _)| index);
        let suffix = laps[0][0].figures[figure].0;
        Line {
            name: if suffix.is_empty() {
                self.name.clone()
            } else {
                format!("{}, {suffix}", self.name)
            },
            target: self.target,
            ours: score(0).expect("our lap records a figure"),
            rival: fastest.and_then(score),
            ratio: fastest.and_then(|rival| {
                median(
                    series(0)
                        .zip(series(rival))
                        .map(|(ours, theirs)| ours / theirs),
                )
            }),
            runs: Vec::new(),
            others: (1..laps.len())
                .filter(|&index| Some(index) != fastest)
                .filter_map(score)
                .collect(),
        }
    }
}

/// Runs all of `rows`, `runs` times over. Each line comes from the run that has its median ratio.
pub fn run_all(rows: &mut [Row], runs: usize, quick: bool) -> Vec<Line> {
    let mut lines: Vec<Vec<Line>> = Vec::new();
    for _ in 0..runs {
        let run: Vec<_> = rows.iter_mut().flat_map(|row| row.run(quick)).collect();
        lines.resize_with(run.len(), Vec::new);
        lines
            .iter_mut()
            .zip(run)
            .for_each(|(all, line)| all.push(line));
    }
    let middle = |mut all: Vec<Line>| {
        let ratios = all.iter().filter_map(|line| line.ratio);
        let ratios = ratios.filter(|_| runs > 1).collect();
        let rank = |line: &Line| line.ratio.unwrap_or(line.ours.nanos);
        all.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
        Line {
            runs: ratios,
            ..all.swap_remove(runs / 2)
        }
    };
    lines.into_iter().map(middle).collect()
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

pub struct Line {
    pub name: String,
    pub target: Option<f64>,
    pub ours: Score,
    pub rival: Option<Score>,
    /// The median of the rounds' ratios.
    pub ratio: Option<f64>,
    /// The ratio of each run, if there were several.
    pub runs: Vec<f64>,
    pub others: Vec<Score>,
}

pub struct Score {
    pub name: String,
    pub nanos: f64,
    /// Cores in use while there was nothing to do.
    pub idle: Option<f64>,
}

/// One contender's turn in one round. It sets up, records its figures, and checks its checksum.
pub struct Lap {
    quick: bool,
    measures_idle: bool,
    figures: Vec<(&'static str, f64)>,
    idle: Option<f64>,
}

impl Lap {
    /// How many events to move: `full`, or far fewer if only checksums matter.
    pub fn events(&self, full: u64) -> u64 {
        if self.quick {
            (full / 50).max(2) & !1
        } else {
            full
        }
    }

    /// Records the time of `work`, for each of its `events`.
    pub fn time(&mut self, events: u64, work: impl FnOnce()) {
        let start = Instant::now();
        work();
        self.record("", start.elapsed().as_nanos() as f64 / events as f64);
    }

    /// As `time`, but only the CPU time of this thread.
    pub fn cpu_time(&mut self, events: u64, work: impl FnOnce()) {
        let start = ThreadTime::now();
        work();
        self.record("", start.elapsed().as_nanos() as f64 / events as f64);
    }

    /// Records a figure in nanoseconds. A `name` gives it a line of its own.
    pub fn record(&mut self, name: &'static str, nanos: f64) {
        self.figures.push((name, nanos));
    }

    /// Call while the consumers are alive and have nothing to do.
    pub fn idle(&mut self) {
        self.idle_with(|| ProcessTime::now().as_duration());
    }

    /// As `idle`, for a contender whose CPU time is told by `clock`.
    pub fn idle_with(&mut self, mut clock: impl FnMut() -> Duration) {
        if self.measures_idle {
            std::thread::sleep(Duration::from_millis(10));
            let (start, cpu) = (Instant::now(), clock());
            std::thread::sleep(Duration::from_millis(50));
            self.idle = Some((clock() - cpu).as_secs_f64() / start.elapsed().as_secs_f64());
        }
    }
}
