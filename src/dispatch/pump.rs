//! Workers' turns, kept until a main loop runs them. `Manual` and the inbox are both made of this.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::{Turn, Worker};
use crate::runtime::sync::{Mutex, thread};
use crate::runtime::time::Instant;
use crate::runtime::{unwind, wait};
use crate::worker::{TurnQueue, WorkerStatus, WorkerThreads};

/// The most events in one turn.
const EVENTS_PER_TURN: usize = 1024;

type WakeHook = Arc<dyn Fn() + Send + Sync>;

pub(crate) struct Pump {
    /// Whether workers that have events take turns event by event.
    alternates: bool,
    state: Mutex<State>,
}

struct State {
    /// Each turn with the owner of its worker, whose shutdown may drop it.
    ready: VecDeque<(Turn, Arc<WorkerThreads>)>,
    /// The worker whose turn must end if another becomes ready.
    running: Option<Arc<WorkerStatus>>,
    /// Workers in a backoff, and when it ends.
    sleeping: Vec<(Instant, Waker)>,
    thread: thread::ThreadId,
    wake: Option<WakeHook>,
    /// Whether a pump is under way or has been asked for, so that the hook need not be called.
    awake: bool,
}

impl Pump {
    pub(crate) fn new(alternates: bool) -> Arc<Self> {
        let state = Mutex::new(State {
            ready: VecDeque::new(),
            running: None,
            sleeping: Vec::new(),
            thread: thread::current().id(),
            wake: None,
            awake: false,
        });
        Arc::new(Self { alternates, state })
    }

    /// Replaces the hook, and calls the new one at once if there is work.
    pub(crate) fn on_wake(&self, wake: WakeHook) {
        let mut _dropped_unlocked = None;
        self.update(|state| {
            _dropped_unlocked = state.wake.replace(wake);
            state.awake = false;
        });
    }

    pub(crate) fn start(self: &Arc<Self>, worker: Worker) {
        // Weak, as the turns are stored in what it points to.
        let (pump, owner) = (Arc::downgrade(self), worker.threads.clone());
        owner.uses(pump.clone());
        worker.on_ready(move |turn| {
            if let Some(pump) = pump.upgrade() {
                pump.update(|state| state.ready.push_back((turn, owner.clone())));
                if owner.is_dismissed() {
                    pump.drop_turns_of(&owner);
                }
            }
        });
    }

    /// As `start`, but runs the worker up to its first event here, so that it asks for no pump
    /// while it has nothing to do.
    pub(crate) fn start_quietly(self: &Arc<Self>, worker: Worker) {
        let was_awake = std::mem::replace(&mut self.state.lock().awake, true);
        let status = worker.status().clone();
        self.start(worker);
        let mut state = self.state.lock();
        let is_first = |(turn, _): &(Turn, _)| Arc::ptr_eq(turn.status(), &status);
        let at = state.ready.iter().rposition(is_first);
        let first = at.and_then(|at| state.ready.remove(at));
        drop(state);
        if let Some((turn, _)) = first {
            status.limit_turn(0);
            turn.run();
        }
        self.update(|state| state.awake = was_awake);
    }

    pub(crate) fn pump(&self, max: usize) -> usize {
        self.pump_while(|done| max.saturating_sub(done))
    }

    pub(crate) fn pump_for(&self, budget: Duration) -> usize {
        let end = wait::deadline(budget);
        self.pump_while(|done| usize::from(done == 0 || end.is_none_or(|end| Instant::now() < end)))
    }

    /// When the first backoff ends.
    pub(crate) fn next_retry(&self) -> Option<Instant> {
        let state = self.state.lock();
        state.sleeping.iter().map(|(due, _)| *due).min()
    }

    /// Has the timer thread wake the workers that are in a backoff, for a loop that will not look.
    pub(crate) fn hand_retries_to_timer(&self) {
        let sleeping = std::mem::take(&mut self.state.lock().sleeping);
        for (due, waker) in sleeping {
            wait::wake_at(due, &waker);
        }
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.state.lock().ready.is_empty()
    }

    pub(crate) fn is_on_current_thread(&self) -> bool {
        self.state.lock().thread == thread::current().id()
    }

    /// Runs turns while `allowance`, given the events so far, allows more.
    fn pump_while(&self, allowance: impl Fn(usize) -> usize) -> usize {
        let mut state = self.state.lock();
        (state.thread, state.awake) = (thread::current().id(), true);
        let due: Vec<_> = state
            .sleeping
            .extract_if(.., |(due, _)| *due <= Instant::now())
            .collect();
        drop(state);
        due.into_iter().for_each(|(_, waker)| waker.wake());

        let mut done = 0;
        while let events @ 1.. = allowance(done).min(EVENTS_PER_TURN)
            && let Some(turn) = self.next_turn(events)
        {
            let (begun, sleep) = turn.run_keeping_time();
            done += begun;
            if let Some((due, waker)) = sleep {
                let mut state = self.state.lock();
                // A worker that lingers for a batch names its deadline again at each event.
                state.sleeping.retain(|(_, other)| !other.will_wake(&waker));
                state.sleeping.push((due, waker));
            }
        }
        self.update(|state| (state.running, state.awake) = (None, false));
        done
    }

    fn next_turn(&self, events: usize) -> Option<Turn> {
        let mut state = self.state.lock();
        let (turn, _) = state.ready.pop_front()?;
        let has_rival = self.alternates && !state.ready.is_empty();
        turn.status()
            .limit_turn(if has_rival { 1 } else { events as u64 });
        state.running = self.alternates.then(|| turn.status().clone());
        Some(turn)
    }

    /// Changes the state, and asks for a pump if one is needed now.
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if state.ready.is_empty() {
            return;
        }
        if let Some(running) = state.running.take() {
            running.interrupt_turn();
        }
        if let Some(wake) = state.wake.clone().filter(|_| !state.awake) {
            state.awake = true;
            drop(state);
            unwind::contain("the wake hook", move || wake());
        }
    }
}

impl TurnQueue for Pump {
    fn drop_turns_of(&self, owner: &Arc<WorkerThreads>) {
        let mut state = self.state.lock();
        let (_dropped_unlocked, kept): (VecDeque<_>, _) = state
            .ready
            .drain(..)
            .partition(|(_, of)| Arc::ptr_eq(of, owner));
        state.ready = kept;
        drop(state);
    }
}
