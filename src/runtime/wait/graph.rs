//! Who waits for whom, across every bus in the process, so that no wait closes a circle.
//!
//! An actor is something that others can wait for: a worker, the lock of a `FnMut` handler, or a
//! thread that reads a receiver. Only a thread that stands for an actor touches the graph, and only
//! when it is about to wait.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::{Listener, Signal};
use crate::runtime::sync::{Mutex, next_id, thread_local};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Actor(u64);

pub(crate) type Actors = SmallVec<[Actor; 4]>;

thread_local! {
    /// Everything that stands still while this thread blocks, outermost first.
    static PLAYING: RefCell<Actors> = const { RefCell::new(Actors::new_const()) };
    static PULLING: Cell<Option<Actor>> = const { Cell::new(None) };
}

impl Actor {
    pub(crate) fn new() -> Self {
        Self(next_id())
    }

    /// This thread stands for the actor until the role is dropped.
    pub(crate) fn play(self) -> Role {
        let _ = PLAYING.try_with(|actors| actors.borrow_mut().push(self));
        Role(PhantomData)
    }
}

#[derive(Debug)]
pub(crate) struct Role(PhantomData<*const ()>);

impl Drop for Role {
    fn drop(&mut self) {
        let _ = PLAYING.try_with(|actors| actors.borrow_mut().pop());
    }
}

/// The actors that this thread stands for.
pub(crate) fn playing() -> Actors {
    PLAYING
        .try_with(|actors| actors.borrow().clone())
        .unwrap_or_default()
}

/// This thread as an actor, if it has ever read a receiver.
pub(crate) fn pulling() -> Option<Actor> {
    PULLING.with(Cell::get)
}

/// The thread that last read one receiver.
#[derive(Debug, Default)]
pub(crate) struct Puller(AtomicU64);

impl Puller {
    pub(crate) fn claim(&self) {
        let me = pulling().unwrap_or_else(Actor::new);
        PULLING.with(|pulling| pulling.set(Some(me)));
        self.0.store(me.0, Relaxed);
    }

    pub(crate) fn get(&self) -> Option<Actor> {
        Some(Actor(self.0.load(Relaxed))).filter(|actor| actor.0 != 0)
    }
}

struct Edge {
    id: u64,
    from: Actors,
    to: Actors,
    /// Set if the wait is for room in a queue, which the waiter can do without.
    room: Option<Listener<Arc<Signal>>>,
}

static GRAPH: Mutex<Vec<Edge>> = Mutex::new(Vec::new());

/// A wait that is in the graph until this is dropped.
#[derive(Debug)]
pub(crate) struct Waiting(u64);

impl Drop for Waiting {
    fn drop(&mut self) {
        GRAPH.lock().retain(|edge| edge.id != self.0);
    }
}

/// Records that `waiter` waits for `workers` to make room, unless they wait for it.
pub(crate) fn wait_for_room(
    waiter: Actors,
    workers: Actors,
    room: &Listener<Arc<Signal>>,
) -> Option<Waiting> {
    // A waiter that has been told to look again will find the circle itself, if there is one.
    let still_waits = |edge: &Edge| !edge.room.as_ref().is_some_and(Listener::is_ready);
    add(waiter, workers, Some(room.twin()), still_waits)
}

/// Records that this thread waits for `lock`, unless waits that cannot give way would close a circle.
pub(crate) fn wait_for_lock(lock: Actor) -> Option<Waiting> {
    insist(playing(), Actors::from_elem(lock, 1))
}

/// Records that this thread waits for `workers` to finish, if anybody could be waiting for it.
pub(crate) fn wait_for_work(blocks: bool, workers: impl FnOnce() -> Actors) -> Option<Waiting> {
    let mut waiter = playing();
    waiter.extend(pulling().filter(|_| blocks));
    if waiter.is_empty() {
        None
    } else {
        insist(waiter, workers())
    }
}

fn insist(waiter: Actors, awaited: Actors) -> Option<Waiting> {
    let waiting = add(waiter, awaited, None, |edge| edge.room.is_none())?;
    // This wait cannot give way, so those that can must look again.
    let graph = GRAPH.lock();
    let rooms = graph.iter().filter_map(|edge| edge.room.as_ref());
    let signals: Vec<_> = rooms.map(Listener::signal).collect();
    drop(graph);
    signals.iter().for_each(|signal| signal.notify());
    Some(waiting)
}

fn add(
    from: Actors,
    to: Actors,
    room: Option<Listener<Arc<Signal>>>,
    counts: impl Fn(&Edge) -> bool,
) -> Option<Waiting> {
    let mut graph = GRAPH.lock();
    let (mut ahead, mut followed) = (to.clone(), HashSet::new());
    while let Some(actor) = ahead.pop() {
        if from.contains(&actor) {
            return None;
        }
        for edge in graph.iter().filter(|edge| edge.from.contains(&actor)) {
            if counts(edge) && followed.insert(edge.id) {
                ahead.extend_from_slice(&edge.to);
            }
        }
    }
    let id = next_id();
    graph.push(Edge { id, from, to, room });
    Some(Waiting(id))
}
