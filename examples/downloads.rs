//! A terminal app whose handlers get `&mut App` on the UI thread. Workers flood it with progress, a
//! panel that is opened late shows the current state, and a dialog consumes keys. When nothing
//! happens, it sleeps.
//!
//! ```sh
//! cargo run --example downloads           # d shows the details, and q quits
//! cargo run --example downloads -- dqdy   # presses these keys on a test backend, and prints each screen
//! ```

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_lite::future::block_on;
use ratatui::backend::{Backend, TestBackend};
use ratatui::crossterm::event::{self as terminal_input, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::widgets::{Block, Clear, Gauge, Paragraph};
use ratatui::{Frame, Terminal};
use typebus::{Event, EventBus, Inbox, Key, LocalSubscription, Retained, WeakBus};

const FILES: [&str; 4] = ["atlas.pdf", "debian.iso", "holiday.mp4", "sonata.flac"];
const CHUNKS: u32 = 20_000;
/// The shortest pause between two frames. Without one, a flood would keep the loop drawing.
const FRAME: Duration = Duration::from_millis(15);

struct Progress {
    file: &'static str,
    chunks: u32,
}
struct Pressed(char);
/// Ctrl-C, which a terminal in raw mode reports as a key.
struct Interrupted;
/// The terminal has a new size. Any event leads to a new frame, so its handler does nothing.
struct Resized;

impl Event for Progress {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.file.into())
    }
}
impl Event for Pressed {}
impl Event for Interrupted {}
impl Event for Resized {}

/// The chunks that each file has so far.
type Chunks = BTreeMap<&'static str, u32>;

/// A part of the screen that follows the downloads for as long as it exists.
struct Panel {
    chunks: Chunks,
    _progress: LocalSubscription,
}

struct App {
    bus: WeakBus,
    inbox: Inbox<App>,
    progress: Retained<Progress>,
    overall: Chunks,
    details: Option<Panel>,
    dialog: Option<LocalSubscription>,
    quit: bool,
}

impl App {
    fn new(bus: &EventBus) -> Result<Self> {
        let inbox = bus.inbox::<Self>();
        inbox.subscribe::<Pressed>(Self::on_key).detach();
        inbox
            .subscribe::<Interrupted>(|app, _| app.quit = true)
            .detach();
        inbox.subscribe::<Resized>(|_, _| {}).detach();
        // In a queue of its own that holds one event for each file, so the flood delays no key.
        let newest = bus.on::<Progress>().latest_per_key();
        let overall = newest.subscribe_local(&inbox, |app, progress| {
            app.overall.insert(progress.file, progress.chunks);
        });
        overall?.detach();
        Ok(Self {
            bus: bus.downgrade(),
            inbox,
            progress: bus.retain(FILES.len()),
            overall: Chunks::new(),
            details: None,
            dialog: None,
            quit: false,
        })
    }

    fn on_key(&mut self, key: &Pressed) -> Result<()> {
        match key.0 {
            'd' if self.details.is_some() => self.details = None,
            'd' => self.details = Some(self.open_details()?),
            'q' => {
                let on_top = self.bus.on::<Pressed>().priority(1);
                self.dialog = Some(on_top.subscribe_local(&self.inbox, Self::on_dialog_key)?);
            }
            _ => {}
        }
        Ok(())
    }

    fn on_dialog_key(&mut self, key: &Pressed) -> ControlFlow<()> {
        match key.0 {
            'y' => self.quit = true,
            'n' => self.dialog = None,
            _ => {}
        }
        ControlFlow::Break(())
    }

    /// The panel begins with each file's retained event, even if that download ended long ago.
    fn open_details(&self) -> Result<Panel> {
        let newest = self.progress.on().latest_per_key();
        let _progress = newest.subscribe_local(&self.inbox, |app, progress| {
            if let Some(panel) = &mut app.details {
                panel.chunks.insert(progress.file, progress.chunks);
            }
        })?;
        let chunks = Chunks::new();
        Ok(Panel { chunks, _progress })
    }

    fn share_done(&self) -> f64 {
        f64::from(self.overall.values().sum::<u32>()) / f64::from(CHUNKS * FILES.len() as u32)
    }

    fn draw(&self, frame: &mut Frame) {
        let rows = Layout::vertical([3, 6, 3].map(Constraint::Length));
        let [top, middle, bottom] = rows.areas(frame.area());
        let title = Block::bordered().title("Downloads (d: details, q: quit)");
        frame.render_widget(Gauge::default().block(title).ratio(self.share_done()), top);
        if let Some(panel) = &self.details {
            let line = |(file, chunks)| format!("{file:<12}{chunks:>6} of {CHUNKS}\n");
            let lines = Paragraph::new(panel.chunks.iter().map(line).collect::<String>());
            frame.render_widget(lines.block(Block::bordered().title("Details")), middle);
        }
        if self.dialog.is_some() {
            frame.render_widget(Clear, bottom);
            frame.render_widget(
                Paragraph::new("Quit? y or n").block(Block::bordered()),
                bottom,
            );
        }
    }

    /// The main loop. It sleeps until there is an event, and draws a frame for all that have come.
    fn run_until<B>(&mut self, terminal: &mut Terminal<B>, done: fn(&Self) -> bool) -> Result<()>
    where
        B: Backend<Error: Send + Sync + 'static>,
    {
        let inbox = self.inbox.clone();
        loop {
            inbox.pump(self, 100);
            terminal.draw(|frame| self.draw(frame))?;
            if done(self) {
                return Ok(());
            }
            thread::sleep(FRAME);
            block_on(inbox.ready());
        }
    }
}

/// Starts a worker for each file. `latency` stands for the network. They end with the bus.
fn start_downloads(bus: &EventBus, latency: Duration) {
    for (file, slowness) in FILES.into_iter().zip(1..) {
        let progress = bus.publisher();
        thread::spawn(move || {
            (1..=CHUNKS).try_for_each(|chunks| {
                thread::sleep(latency * slowness);
                progress.publish(Progress { file, chunks })
            })
        });
    }
}

fn read_terminal(bus: WeakBus) -> Result<()> {
    loop {
        let input = terminal_input::read()?;
        let key = input.as_key_press_event();
        match key.map(|key| (key.modifiers, key.code)) {
            Some((KeyModifiers::CONTROL, KeyCode::Char('c'))) => bus.publish(Interrupted)?,
            Some((_, KeyCode::Char(key))) => bus.publish(Pressed(key))?,
            _ if input.is_resize() => bus.publish(Resized)?,
            _ => {}
        }
    }
}

/// Lets the downloads finish, and then presses each key.
fn play(bus: &EventBus, app: &mut App, keys: &str) -> Result<()> {
    let mut terminal = Terminal::new(TestBackend::new(44, 12))?;
    start_downloads(bus, Duration::ZERO);
    app.run_until(&mut terminal, |app| app.share_done() == 1.0)?;
    for key in keys.chars() {
        bus.publish(Pressed(key))?;
        app.run_until(&mut terminal, |_| true)?;
        for row in terminal.backend().to_string().lines() {
            println!("{key} {row}");
        }
    }
    ensure!(app.quit, "these keys do not quit");
    Ok(())
}

fn main() -> Result<()> {
    let bus = EventBus::new();
    let mut app = App::new(&bus)?;
    if let Some(keys) = std::env::args().nth(1) {
        return play(&bus, &mut app, &keys);
    }
    start_downloads(&bus, Duration::from_micros(200));
    let input = bus.downgrade();
    ratatui::run(|terminal| {
        thread::spawn(|| read_terminal(input));
        app.run_until(terminal, |app| app.quit)
    })?;
    // Before the app's subscriptions end, or the workers' last events would be dead ones.
    Ok(bus.shutdown(Duration::from_secs(1))?)
}
