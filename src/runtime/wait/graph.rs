//! Who waits for whom, across every bus in the process, so that no wait closes a circle.
//!
//! An actor is something that others can wait for: a worker, the lock of a `FnMut` handler, or a
//! thread that reads a receiver or has an inbox. Only a thread that stands for an actor touches the
//! graph, and only when it is about to wait.

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Poll;

use foldhash::{HashMap, HashSet};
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
    static INBOX_THREAD: Cell<Option<Actor>> = const { Cell::new(None) };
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

    /// An inbox's thread, as far as it waits with no deadline.
    pub(crate) fn blocked_for_ever(self) -> Self {
        Self(self.0 | 1 << 62)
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

/// This thread as the one that pumps its inboxes, for handlers to wait for.
pub(crate) fn inbox_thread() -> Actor {
    let actor = INBOX_THREAD.with(Cell::get).unwrap_or_else(Actor::new);
    INBOX_THREAD.with(|thread| thread.set(Some(actor)));
    actor
}

/// Records that this thread, if it has an inbox, may not pump until some wait of its own is over.
/// `is_endless` says that the thread itself blocks, with no deadline.
///
/// That wait may need any handler, as a read of a receiver does. So handlers use the inbox's headroom
/// meanwhile, and those that are waiting for the pump are told to look again.
pub(crate) fn pumping_is_held_up(is_endless: bool) -> Option<Waiting> {
    let thread = INBOX_THREAD.with(Cell::get)?;
    let mut from = Actors::from_elem(thread, 1);
    from.extend(is_endless.then(|| thread.blocked_for_ever()));
    let edge = Edge::new(from.clone(), Actors::new(), Need::Anyone);
    let waiting = add(edge, |_, _| false);
    look_again(&|edge| still_waits(edge) && edge.to.iter().any(|to| from.contains(to)));
    waiting
}

/// Calls `pumping_is_held_up` for a future, when that first has to wait.
#[derive(Default)]
pub(crate) struct PumpHold(Option<Waiting>);

impl PumpHold {
    #[inline]
    pub(crate) fn note<T>(&mut self, poll: Poll<T>) -> Poll<T> {
        if poll.is_pending() && self.0.is_none() {
            self.0 = pumping_is_held_up(false);
        }
        poll
    }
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

/// Whether this thread belongs to an executor or a main loop, which may have any other work for it.
pub(crate) fn is_borrowed_thread() -> bool {
    is_in_task() || playing().contains(&Actor::MAIN_LOOP)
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

/// What a waiter needs of the actors that it waits for.
enum Need {
    /// Room in their queue, which the waiter can do without.
    Room(Listener<Arc<Signal>>),
    /// Work, which some of them may have done already.
    Work,
    /// A lock or a reply, which the one actor has yet to give. With a limit, that needs a free call too.
    Answer(Option<CallLimit>),
    /// Perhaps anything of anyone. See `pumping_is_held_up`.
    Anyone,
}

struct Edge {
    id: u64,
    from: Actors,
    to: Actors,
    need: Need,
}

impl Edge {
    fn new(from: Actors, to: Actors, need: Need) -> Self {
        let id = next_id();
        Self { id, from, to, need }
    }

    fn room(&self) -> Option<&Listener<Arc<Signal>>> {
        match &self.need {
            Need::Room(room) => Some(room),
            _ => None,
        }
    }

    fn limit(&self) -> Option<CallLimit> {
        match self.need {
            Need::Answer(limit) => limit,
            _ => None,
        }
    }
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
    let edge = Edge::new(waiter, workers, Need::Room(room.twin()));
    add(edge, |graph, new| {
        let may_need_waiter = |edge: &Edge| {
            matches!(edge.need, Need::Anyone) && edge.from.iter().any(|from| new.to.contains(from))
        };
        graph.iter().any(may_need_waiter) || is_stuck(graph, new, still_waits)
    })
}

/// A waiter that has been told to look again will find the circle itself, if there is one.
fn still_waits(edge: &Edge) -> bool {
    !edge.room().is_some_and(Listener::is_ready)
}

/// Records that this thread waits for `lock`, unless waits that cannot give way would close a circle.
pub(crate) fn wait_for_lock(lock: Actor) -> Option<Waiting> {
    let edge = Edge::new(playing(), Actors::from_elem(lock, 1), Need::Answer(None));
    insist(edge, answer_is_stuck)
}

/// Waiting would close a circle.
pub(crate) struct Circle;

/// Records that this thread waits for `workers` to finish, if anybody could be waiting for it.
pub(crate) fn wait_for_work(blocks: bool, workers: impl FnOnce() -> Actors) -> Option<Waiting> {
    try_wait_for_work(blocks, workers).ok().flatten()
}

/// As `wait_for_work`, for a caller that gives up if the workers wait for it.
pub(crate) fn try_wait_for_work(
    blocks: bool,
    workers: impl FnOnce() -> Actors,
) -> Result<Option<Waiting>, Circle> {
    // It cannot be stuck for want of a free call, since it may not need all its actors any more.
    let closes_circle: IsStuck = |graph, new| follow(graph, new, cannot_give_way).is_err();
    try_wait(blocks, closes_circle, || (workers(), Need::Work))
}

/// As `try_wait_for_work`, for a request. `responder` gives its actor and the limit on its calls.
pub(crate) fn try_wait_for_reply(
    blocks: bool,
    responder: impl FnOnce() -> (Actors, Option<CallLimit>),
) -> Result<Option<Waiting>, Circle> {
    try_wait(blocks, answer_is_stuck, || {
        let (actors, limit) = responder();
        (actors, Need::Answer(limit))
    })
}

fn try_wait(
    blocks: bool,
    check: IsStuck,
    awaited: impl FnOnce() -> (Actors, Need),
) -> Result<Option<Waiting>, Circle> {
    let mut waiter = playing();
    if blocks {
        waiter.extend(blocked_with_thread());
    }
    if waiter.is_empty() {
        return Ok(None);
    }
    let (awaited, need) = awaited();
    insist(Edge::new(waiter, awaited, need), check)
        .map(Some)
        .ok_or(Circle)
}

/// Says whether a new wait could never end, given those in the graph.
type IsStuck = fn(&[Edge], &Edge) -> bool;

fn cannot_give_way(edge: &Edge) -> bool {
    edge.room().is_none()
}

fn answer_is_stuck(graph: &[Edge], new: &Edge) -> bool {
    is_stuck(graph, new, cannot_give_way)
}

/// Adds a wait that cannot give way, and has those that can look again.
fn insist(new: Edge, check: IsStuck) -> Option<Waiting> {
    let waiting = add(new, check)?;
    look_again(&|_| true);
    Some(waiting)
}

/// Wakes those of the waits for room that `is_affected` accepts.
fn look_again(is_affected: &dyn Fn(&Edge) -> bool) {
    let graph = GRAPH.lock();
    let affected = graph.iter().filter(|edge| is_affected(edge));
    let signals: Vec<_> = affected
        .filter_map(|edge| Some(edge.room()?.signal()))
        .collect();
    drop(graph);
    signals.iter().for_each(|signal| signal.notify());
}

fn add(new: Edge, check: IsStuck) -> Option<Waiting> {
    let (mut graph, id) = (GRAPH.lock(), new.id);
    if check(&graph, &new) {
        return None;
    }
    graph.push(new);
    Some(Waiting(id))
}

/// Few threads wait at a time, so a search seldom allocates.
type Reached = SmallVec<[bool; 16]>;

/// Follows the waits that count from `new` on, and says of each in the graph whether it was reached.
fn follow(graph: &[Edge], new: &Edge, counts: fn(&Edge) -> bool) -> Result<Reached, Circle> {
    let (mut ahead, mut reached) = (new.to.clone(), Reached::from_elem(false, graph.len()));
    while let Some(actor) = ahead.pop() {
        if new.from.contains(&actor) {
            return Err(Circle);
        }
        for (edge, is_reached) in graph.iter().zip(&mut reached) {
            if !*is_reached && edge.from.contains(&actor) && counts(edge) {
                *is_reached = true;
                ahead.extend_from_slice(&edge.to);
            }
        }
    }
    Ok(reached)
}

/// Whether `new` closes a circle, or leaves a worker that it needs with no free call.
fn is_stuck(graph: &[Edge], new: &Edge, counts: fn(&Edge) -> bool) -> bool {
    let Ok(reached) = follow(graph, new, counts) else {
        return true;
    };
    let reached = graph
        .iter()
        .zip(reached)
        .filter(|(_, is_reached)| *is_reached);
    let limits = reached.filter_map(|(edge, _)| edge.limit());
    let mut limits: Vec<_> = limits.chain(new.limit()).collect();
    limits.dedup();
    // A wait for `Work` may not need all its actors any more. Counting it by mistake would fail a
    // request, whereas a wait for room only goes into the headroom.
    let is_trusted = |edge: &&Edge| match new.need {
        Need::Room(_) => counts(edge),
        _ => matches!(edge.need, Need::Answer(_)),
    };
    let waits = || graph.iter().chain([new]).filter(is_trusted);
    let may_be_reached = |limit: &CallLimit| {
        let of_worker = waits().filter(|edge| edge.from.contains(&limit.worker));
        of_worker.count() >= limit.calls
    };
    is_trusted(&new)
        && limits.iter().any(may_be_reached)
        && endless(waits().collect()).any(|stuck| stuck == new.id)
}

/// The ids of the `waits` that can never end. Each needs an actor that is in one of them, or a call of a
/// worker whose calls are all in them.
fn endless(mut waits: Vec<&Edge>) -> impl Iterator<Item = u64> {
    // Those that can end are taken away, until all that are left depend on each other.
    loop {
        let (mut waiters, mut calls) = (HashSet::default(), HashMap::<Actor, usize>::default());
        for edge in &waits {
            // A call plays its worker and then its key, so the distinct actors that follow a worker
            // are its calls. The counts of other actors are never read.
            for (at, actor) in edge.from.iter().enumerate() {
                if waiters.insert(*actor) && at > 0 {
                    *calls.entry(edge.from[at - 1]).or_default() += 1;
                }
            }
        }
        let is_reached =
            |limit: CallLimit| calls.get(&limit.worker).is_some_and(|n| *n >= limit.calls);
        let before = waits.len();
        waits.retain(|edge| {
            edge.limit().is_some_and(is_reached) || edge.to.iter().any(|to| waiters.contains(to))
        });
        if waits.len() == before {
            return waits.into_iter().map(|edge| edge.id);
        }
    }
}
