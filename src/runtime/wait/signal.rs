use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use smallvec::SmallVec;

use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::{AtomicU64, Ordering};

/// Tells any number of waiters that something changed.
#[derive(Debug, Default)]
pub(crate) struct Signal {
    generation: AtomicU64,
    /// Each waker with its listener's ticket. Tickets rise along the list.
    waiters: Mutex<Vec<(u64, Waker)>>,
}

impl Signal {
    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        // Acquire: pairs with the increment in `notify`.
        self.generation.load(Ordering::Acquire)
    }

    pub(crate) fn notify(&self) {
        let mut waiters = self.waiters.lock();
        self.generation.fetch_add(1, Ordering::Release);
        let woken: SmallVec<[_; 8]> = waiters.drain(..).collect();
        drop(waiters);
        for (_, waker) in woken {
            super::wake(waker);
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

/// Ready once its signal has been notified since the generation `seen`.
#[derive(Debug)]
pub(crate) struct Listener<S: Deref<Target = Signal>> {
    signal: S,
    seen: u64,
    ticket: Option<u64>,
}

impl<S: Deref<Target = Signal>> Listener<S> {
    /// Listens from now on.
    pub(crate) fn new(signal: S) -> Self {
        let seen = signal.generation();
        Self {
            signal,
            seen,
            ticket: None,
        }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.signal.generation() != self.seen
    }

    fn leave(&mut self) {
        if let Some(ticket) = self.ticket.take()
            && !self.is_ready()
        {
            let mut waiters = self.signal.waiters.lock();
            let at = waiters.binary_search_by_key(&ticket, |(held, _)| *held);
            // After a notification, the same ticket may be another listener's.
            let at = at.ok().filter(|_| !self.is_ready());
            let _dropped_unlocked = at.map(|at| waiters.remove(at));
            drop(waiters);
        }
    }
}

impl Listener<Arc<Signal>> {
    pub(super) fn twin(&self) -> Self {
        Self {
            signal: self.signal.clone(),
            seen: self.seen,
            ticket: None,
        }
    }

    pub(super) fn signal(&self) -> Arc<Signal> {
        self.signal.clone()
    }
}

impl<S: Deref<Target = Signal> + Unpin> Future for Listener<S> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        this.leave();
        let waker = cx.waker().clone();
        let mut waiters = this.signal.waiters.lock();
        if this.is_ready() {
            return Poll::Ready(());
        }
        let ticket = waiters.last().map_or(0, |(last, _)| last + 1);
        waiters.push((ticket, waker));
        this.ticket = Some(ticket);
        Poll::Pending
    }
}

impl<S: Deref<Target = Signal>> Drop for Listener<S> {
    fn drop(&mut self) {
        self.leave();
    }
}

/// A gate that opens once and stays open.
#[derive(Debug, Default)]
pub(crate) struct Latch(Signal);

impl Latch {
    pub(crate) fn open(&self) {
        self.0.notify();
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.0.generation() != 0
    }

    pub(crate) fn opened(&self) -> Listener<&Signal> {
        Listener {
            signal: &self.0,
            seen: 0,
            ticket: None,
        }
    }
}

/// Keeps a latch shut for as long as any clone of it lives.
#[derive(Clone, Debug)]
pub(crate) struct Hold {
    _opener: Arc<Opener>,
}

#[derive(Debug)]
struct Opener(Arc<Latch>);

impl Hold {
    pub(crate) fn new() -> (Self, Arc<Latch>) {
        let latch = Arc::<Latch>::default();
        let _opener = Arc::new(Opener(latch.clone()));
        (Self { _opener }, latch)
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        self.0.open();
    }
}
