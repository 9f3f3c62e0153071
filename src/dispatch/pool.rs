use std::io;
use std::sync::Arc;

use crossbeam::channel::{Sender, unbounded};

use super::{Dispatcher, Layout, Sharing, Turn, Worker};
use crate::runtime::sync::{Mutex, thread};
use crate::worker::Shift;

/// A few threads that any number of subscriptions take turns on, each in its own order.
///
/// Turns are first come, first served, and last a few milliseconds. A retry's backoff holds its
/// subscriber, not a thread. Clones share the threads, also between buses.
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
        let spawn = |index| {
            let queue = queue.clone();
            let thread = thread::Builder::new().name(format!("typebus pool {index}"));
            thread.spawn(move || queue.iter().map_while(|turn| turn).for_each(Turn::run))
        };
        let threads = (0..size).map(spawn).collect::<io::Result<_>>()?;
        Ok(Self {
            turns,
            threads,
            workers: 0,
        })
    }
}

/// One worker's use of the threads. The last to end stops them, and its bus joins them.
struct Tenancy(Arc<Shared>, Shift);

impl Drop for Tenancy {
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
        Layout::per_handler().or_shared(Sharing::of(&self.0))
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
        let tenancy = Tenancy(self.0.clone(), worker.crew.enlist());
        worker.on_ready_holding(tenancy, move |turn| drop(turns.send(Some(turn))));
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
