//! Who waits for whom, across every bus in the process, so that no wait closes a circle.
//!
//! An actor is something that others can wait for: a worker, the lock of a `FnMut` handler, or a
//! thread that reads a receiver. Only a thread that stands for an actor touches the graph, and only
//! when it is about to wait.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::marker::PhantomData;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Listener, Signal};
use crate::runtime::sync::{Mutex, next_id, thread_local};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Actor(u64);

pub(crate) type Actors = SmallVec<[Actor; 4]>;

thread_local! {
    /// Everything that stands still while this thread blocks, outermost first.
    static PLAYING: RefCell<Actors> = const { RefCell::new(Actors::new_const()) };
    static THREAD: Cell<Option<Actor>> = const { Cell::new(None) };
    static IN_TASK: Cell<bool> = const { Cell::new(false) };
}

impl Actor {
    /// Any async executor. Nothing says which of its threads a task will need, so all count as one.
    pub(crate) const EXECUTOR: Self = Self(u64::MAX);
    /// Any loop that lends its thread to a worker, and that may read a receiver between two turns.
    pub(crate) const MAIN_LOOP: Self = Self(u64::MAX - 1);

    /// The part of this worker that handles one key, where it handles several at a time.
    pub(crate) fn for_key(self, key: &impl Hash) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one((self, key)) | 1 << 63)
    }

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

/// Whether `playing` is empty.
#[inline]
pub(crate) fn plays_none() -> bool {
    PLAYING
        .try_with(|actors| actors.borrow().is_empty())
        .unwrap_or(true)
}

/// This thread as an actor, for a receiver to remember who reads it.
#[inline]
pub(crate) fn this_thread() -> Actor {
    THREAD.with(|thread| {
        let actor = thread.get().unwrap_or_else(Actor::new);
        thread.set(Some(actor));
        actor
    })
}

/// What stands still, beside `playing`, if this thread blocks with no deadline.
pub(crate) fn blocked_with_thread() -> impl Iterator<Item = Actor> {
    let executor = is_in_task().then_some(Actor::EXECUTOR);
    THREAD.with(Cell::get).into_iter().chain(executor)
}

/// Whether this thread is known to be running an async task.
pub(crate) fn is_in_task() -> bool {
    #[cfg(feature = "tokio")]
    if tokio::runtime::worker_index().is_some() {
        return true;
    }
    IN_TASK.with(Cell::get)
}

/// Runs `poll`, which is part of an async call, with `is_in_task` true.
#[inline(always)]
pub(crate) fn in_task<R>(poll: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        #[inline(always)]
        fn drop(&mut self) {
            IN_TASK.with(|flag| flag.set(self.0));
        }
    }
    let _restore = Restore(IN_TASK.with(|flag| flag.replace(true)));
    poll()
}

/// A worker that makes at most this many calls at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CallLimit {
    pub(crate) worker: Actor,
    pub(crate) calls: usize,
}

struct Edge {
    id: u64,
    from: Actors,
    to: Actors,
    /// Set if the awaited work also needs any one of a worker's calls to end.
    limit: Option<CallLimit>,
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
    add(waiter, workers, None, Some(room.twin()), still_waits)
}

/// Records that this thread waits for `lock`, unless waits that cannot give way would close a circle.
pub(crate) fn wait_for_lock(lock: Actor) -> Option<Waiting> {
    insist(playing(), Actors::from_elem(lock, 1), None)
}

/// Waiting would close a circle.
pub(crate) struct Circle;

/// Records that this thread waits for `workers` to finish, if anybody could be waiting for it.
pub(crate) fn wait_for_work(blocks: bool, workers: impl FnOnce() -> Actors) -> Option<Waiting> {
    try_wait_for_work(blocks, || (workers(), None))
        .ok()
        .flatten()
}

/// As `wait_for_work`, for a caller that gives up if the workers wait for it.
pub(crate) fn try_wait_for_work(
    blocks: bool,
    workers: impl FnOnce() -> (Actors, Option<CallLimit>),
) -> Result<Option<Waiting>, Circle> {
    let mut waiter = playing();
    if blocks {
        waiter.extend(blocked_with_thread());
    }
    if waiter.is_empty() {
        return Ok(None);
    }
    let (workers, limit) = workers();
    insist(waiter, workers, limit).map(Some).ok_or(Circle)
}

fn insist(waiter: Actors, awaited: Actors, limit: Option<CallLimit>) -> Option<Waiting> {
    let waiting = add(waiter, awaited, limit, None, |edge| edge.room.is_none())?;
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
    limit: Option<CallLimit>,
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
    graph.push(Edge {
        id,
        from,
        to,
        limit,
        room,
    });
    if last_wait_blocks_every_call(&graph, counts) {
        let _dropped_unlocked = graph.pop();
        drop(graph);
        return None;
    }
    Some(Waiting(id))
}

/// Whether the last wait can never end, because it needs a worker whose calls are all in such waits.
fn last_wait_blocks_every_call(graph: &[Edge], counts: impl Fn(&Edge) -> bool) -> bool {
    let mut limits: SmallVec<[CallLimit; 4]> = SmallVec::new();
    for limit in graph.iter().filter_map(|edge| edge.limit) {
        if !limits.contains(&limit) {
            limits.push(limit);
        }
    }
    if limits.is_empty() {
        return false;
    }
    // Waits that can end are taken away, until all that are left depend on each other.
    let mut stuck: Vec<_> = graph.iter().filter(|edge| counts(edge)).collect();
    loop {
        limits.retain(|limit| {
            // A call may wait for several things at once.
            let of_worker = stuck.iter().filter_map(|edge| edge.call_of(limit.worker));
            of_worker.clone().count() >= limit.calls
                && of_worker.collect::<HashSet<_>>().len() >= limit.calls
        });
        if limits.is_empty() {
            return false;
        }
        let waiters: HashSet<_> = stuck.iter().flat_map(|edge| &edge.from).copied().collect();
        let before = stuck.len();
        stuck.retain(|edge| {
            edge.limit.is_some_and(|limit| limits.contains(&limit))
                || edge.to.iter().any(|actor| waiters.contains(actor))
        });
        if stuck.len() == before {
            return stuck.last().map(|edge| edge.id) == graph.last().map(|edge| edge.id);
        }
    }
}

impl Edge {
    /// Which call of a concurrent `worker` waits here. A call plays its worker, and then its key.
    fn call_of(&self, worker: Actor) -> Option<Actor> {
        let at = self.from.iter().position(|actor| *actor == worker)?;
        self.from.get(at + 1).copied()
    }
}
