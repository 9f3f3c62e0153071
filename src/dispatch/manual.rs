use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::{Dispatcher, Layout, Sharing, Turn, Worker};
use crate::runtime::sync::{Mutex, thread};
use crate::runtime::{unwind, wait};
use crate::worker::Depot;
use crate::worker::WorkerThreads;

/// Handlers run when a UI or game loop pumps them, in publish order. It starts no thread.
///
/// ```
/// use typebus::{EventBus, dispatch::Manual};
///
/// let pump = Manual::new();
/// let bus = EventBus::builder().dispatcher(pump.clone()).build()?;
/// let _log = bus.subscribe::<String>(|line| println!("{line}"));
/// bus.publish(String::from("queued until the next frame"))?;
/// assert_eq!(pump.pump(100), 1);
/// # Ok::<(), anyhow::Error>(())
/// ```
///
/// The pump's thread is the one that pumped last or, before that, the one that made this value. The
/// bus never waits there: a full queue takes events into its headroom, and `flush` is refused.
#[derive(Clone)]
pub struct Manual(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    wake: Box<dyn Fn() + Send + Sync>,
}

struct State {
    ready: VecDeque<(Turn, Arc<WorkerThreads>)>,
    /// Workers in a backoff, and when it ends.
    sleeping: Vec<(Instant, Waker)>,
    thread: thread::ThreadId,
    /// Whether a pump is under way or has been asked for, so that the hook need not be called.
    awake: bool,
}

impl Manual {
    /// A dispatcher for a loop that pumps on every frame.
    pub fn new() -> Self {
        Self::with_wake(|| {})
    }

    /// A dispatcher for a loop that sleeps: `wake` is called, from any thread, when a pump is needed.
    ///
    /// It is called once between pumps, and after a pump that left work. It should only post a message.
    pub fn with_wake(wake: impl Fn() + Send + Sync + 'static) -> Self {
        let thread = thread::current().id();
        let state = State {
            ready: VecDeque::new(),
            sleeping: Vec::new(),
            thread,
            awake: false,
        };
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            wake: Box::new(wake),
        }))
    }

    /// Handles up to `max` events on this thread, follow-ups included, and returns how many it did.
    pub fn pump(&self, max: usize) -> usize {
        self.pump_while(|done| max.saturating_sub(done))
    }

    /// Handles events until there are none or `budget` is spent, and returns how many it did.
    ///
    /// A handler is never interrupted, and one waiting event is handled whatever the budget.
    pub fn pump_for(&self, budget: Duration) -> usize {
        let end = wait::deadline(budget);
        self.pump_while(|done| usize::from(done == 0 || end.is_none_or(|end| Instant::now() < end)))
    }

    /// When a retry's backoff ends. A loop that sleeps should pump then, as no thread will wake it.
    pub fn next_retry(&self) -> Option<Instant> {
        self.0
            .state
            .lock()
            .sleeping
            .iter()
            .map(|(due, _)| *due)
            .min()
    }

    fn pump_while(&self, allowance: impl Fn(usize) -> usize) -> usize {
        let mut state = self.0.state.lock();
        (state.thread, state.awake) = (thread::current().id(), true);
        let due: Vec<_> = state
            .sleeping
            .extract_if(.., |(due, _)| *due <= Instant::now())
            .collect();
        drop(state);
        due.into_iter().for_each(|(_, waker)| waker.wake());

        let mut done = 0;
        while let events @ 1.. = allowance(done).min(1024)
            && let Some(turn) = self.0.next_turn()
        {
            let (handled, sleep) = turn.run_keeping_time(events as u32);
            done += handled as usize;
            if let Some(sleep) = sleep {
                self.0.state.lock().sleeping.push(sleep);
            }
        }
        self.0.update(|state| state.awake = false);
        done
    }
}

impl Shared {
    fn next_turn(&self) -> Option<Turn> {
        self.state.lock().ready.pop_front().map(|(turn, _)| turn)
    }

    /// Changes the state, and asks for a pump if one is needed now.
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if !state.awake && !state.ready.is_empty() {
            state.awake = true;
            drop(state);
            unwind::contain("the wake hook", &self.wake);
        }
    }
}

impl Depot for Shared {
    fn drop_turns_of(&self, crew: &Arc<WorkerThreads>) {
        let mut state = self.state.lock();
        let (_dropped_unlocked, kept): (VecDeque<_>, _) = state
            .ready
            .drain(..)
            .partition(|(_, of)| Arc::ptr_eq(of, crew));
        state.ready = kept;
        drop(state);
    }
}

impl Dispatcher for Manual {
    fn layout(&self) -> Layout {
        Layout::sharded(1).or_shared(Sharing::of(&self.0))
    }

    fn start(&self, worker: Worker) -> io::Result<()> {
        // Weak, as the turns are stored in what it points to.
        let (shared, crew) = (Arc::downgrade(&self.0), worker.crew.clone());
        crew.uses(shared.clone());
        worker.on_ready(move |turn| {
            if let Some(shared) = shared.upgrade() {
                shared.update(|state| state.ready.push_back((turn, crew.clone())));
                if crew.is_dismissed() {
                    shared.drop_turns_of(&crew);
                }
            }
        });
        Ok(())
    }

    fn needs_current_thread(&self) -> bool {
        self.0.state.lock().thread == thread::current().id()
    }

    fn name(&self) -> &'static str {
        "manual"
    }
}

impl Default for Manual {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Manual {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manual").finish_non_exhaustive()
    }
}
