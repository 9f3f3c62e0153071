use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crossbeam_channel::{Receiver, Sender, bounded, never, select_biased, unbounded};

use super::{Dispatcher, Layout, Sharing, Turn, Worker};
use crate::runtime::sync::{Mutex, spawn_named, thread};
use crate::runtime::wait;
use crate::worker::ActiveThread;

/// A few threads that any number of subscriptions take turns on, each in its own order.
///
/// Turns are first come, first served, and last a few milliseconds. A retry's backoff holds its
/// subscriber, not a thread. Clones share the threads, also between buses.
///
/// If every thread of a pool of two or more is waiting in a call of this crate, such as a `request`,
/// one more runs turns until that wait ends, since those turns may be what they all wait for.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    size: usize,
    running: Mutex<Option<Running>>,
}

#[derive(Debug)]
struct Running {
    /// `None` stops one thread.
    turns: Sender<Option<Turn>>,
    threads: Vec<thread::JoinHandle<()>>,
    workers: usize,
}

impl Pool {
    /// `threads` threads, 1 to 4,096. They start with the first subscription and end with the last.
    pub fn new(threads: usize) -> Self {
        Self(Arc::new(Shared {
            size: threads,
            running: Mutex::new(None),
        }))
    }
}

impl Running {
    fn start(size: usize) -> io::Result<Self> {
        Layout::check_workers(size)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        let (turns, queue) = unbounded::<Option<Turn>>();
        let unblocked = Arc::new(AtomicUsize::new(size));
        let spawn = |index| {
            let thread = PoolThread {
                queue: queue.clone(),
                unblocked: (size > 1).then(|| unblocked.clone()),
            };
            spawn_named(
                &format!("typebus pool {index}"),
                Box::new(move || thread.run(&never())),
            )
        };
        let threads = (0..size).map(spawn).collect::<io::Result<_>>()?;
        Ok(Self {
            turns,
            threads,
            workers: 0,
        })
    }
}

#[derive(Clone)]
struct PoolThread {
    queue: Receiver<Option<Turn>>,
    /// How many of the pool's threads are not waiting in `block_on`. A pool of one does not count,
    /// since the bus never makes its thread wait for it.
    unblocked: Option<Arc<AtomicUsize>>,
}

impl PoolThread {
    /// Runs turns until the pool stops, or until `relieved` is disconnected.
    fn run(self, relieved: &Receiver<()>) {
        let this = self.clone();
        wait::on_block(Box::new(move || Box::new(this.block())));
        loop {
            select_biased! {
                recv(relieved) -> _ => return,
                recv(self.queue) -> turn => match turn {
                    Ok(Some(turn)) => turn.run_on_pool(),
                    _ => return,
                },
            }
        }
    }

    /// Counts this thread as blocked until the result is dropped. The last starts a substitute.
    fn block(&self) -> Option<Blocked> {
        let unblocked = self.unblocked.clone()?;
        let one_less = |count: usize| (count > 1).then(|| count - 1);
        if unblocked.fetch_update(SeqCst, SeqCst, one_less).is_ok() {
            return Some(Blocked::Counted(unblocked));
        }
        // The substitute takes this thread's place in the count.
        let ((_relief, relieved), substitute) = (bounded(0), self.clone());
        spawn_named("typebus pool", Box::new(move || substitute.run(&relieved))).ok()?;
        Some(Blocked::Substituted { _relief })
    }
}

enum Blocked {
    Counted(Arc<AtomicUsize>),
    Substituted { _relief: Sender<()> },
}

impl Drop for Blocked {
    fn drop(&mut self) {
        if let Self::Counted(unblocked) = self {
            unblocked.fetch_add(1, SeqCst);
        }
    }
}

/// One worker's use of the threads. The last to end stops them, and its bus joins them.
struct PoolUse(Arc<Shared>, ActiveThread);

impl Drop for PoolUse {
    fn drop(&mut self) {
        let idle = self.0.running.lock().take_if(|running| {
            running.workers -= 1;
            running.workers == 0
        });
        if let Some(Running { turns, threads, .. }) = idle {
            threads.iter().for_each(|_| drop(turns.send(None)));
            self.1.0.adopt(threads);
        }
    }
}

impl Dispatcher for Pool {
    fn layout(&self) -> Layout {
        if Layout::check_workers(self.0.size).is_err() {
            // A layout that the bus refuses for the same reason, when it is built.
            return Layout::sharded(self.0.size);
        }
        Layout::per_handler()
            .or_shared(Sharing::of(&self.0))
            .on_threads()
    }

    fn start(&self, worker: Worker) -> io::Result<()> {
        let mut state = self.0.running.lock();
        let running = match &mut *state {
            Some(running) => running,
            stopped => stopped.insert(Running::start(self.0.size)?),
        };
        running.workers += 1;
        let turns = running.turns.clone();
        drop(state);
        let pool_use = PoolUse(self.0.clone(), worker.threads.activate());
        worker.on_ready_holding(pool_use, move |turn| drop(turns.send(Some(turn))));
        Ok(())
    }

    fn needs_current_thread(&self) -> bool {
        // With more threads, the bus sees for itself whether a worker has one.
        if self.0.size > 1 {
            return false;
        }
        let me = thread::current().id();
        let running = self.0.running.lock();
        running
            .iter()
            .flat_map(|running| &running.threads)
            .any(|thread| thread.thread().id() == me)
    }

    fn name(&self) -> &'static str {
        "pool"
    }
}
