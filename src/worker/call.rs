//! One call of a handler: what comes of it, and the future of an async one.

use std::any::Any;
use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Poll};

use anyhow::anyhow;

use super::{Outcome, Tracker};
use crate::runtime::sync::Mutex;
use crate::runtime::unwind;
use crate::runtime::wait::graph::{self, Actor};

/// How one call of a handler went. No variant holds more than a thin pointer, so that a call returns
/// it in two registers.
pub(crate) enum CallResult {
    Done,
    /// Done, and the handlers after it on this queue skip the event.
    Consumed,
    Skipped,
    Aborted,
    Failed(anyhow::Error),
    /// Failed, in a way that another attempt cannot mend.
    Refused(anyhow::Error),
    Running(Running),
}

impl CallResult {
    /// Calls a handler.
    #[inline(always)]
    pub(crate) fn call<O: Outcome>(handler: impl FnOnce() -> O) -> Self {
        match unwind::catch(|| handler().into_result()) {
            Ok(Ok(())) => Self::Done,
            Ok(Err(error)) | Err(error) => Self::failed(error),
        }
    }

    /// Out of line, so that a call that succeeds sets only one register.
    #[cold]
    #[inline(never)]
    fn failed(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }

    /// Calls an async handler.
    #[inline]
    pub(crate) fn start<F>(handler: impl FnOnce() -> F) -> Self
    where
        F: Future<Output: CallOutput> + Send + 'static,
    {
        match unwind::catch(handler) {
            Ok(future) => Self::Running(Running::new(future)),
            Err(error) => Self::Failed(error),
        }
    }

    /// Polls a running call once, which is all that many need.
    #[inline]
    pub(crate) fn poll_once(self, cx: &mut Context<'_>, tracker: Option<&Tracker>) -> Self {
        let Self::Running(mut running) = self else {
            return self;
        };
        match running.poll(cx, tracker) {
            Poll::Pending => Self::Running(running),
            Poll::Ready(ended) => ended,
        }
    }
}

/// What a call returns: a handler's `Outcome`, or a responder's `Answer`.
pub(crate) trait CallOutput {
    /// `tracker` is that of the call's event.
    fn finish(self, tracker: Option<&Tracker>) -> anyhow::Result<()>;
}

impl<O: Outcome> CallOutput for O {
    #[inline(always)]
    fn finish(self, _: Option<&Tracker>) -> anyhow::Result<()> {
        self.into_result()
    }
}

/// A responder's id, and what it has returned.
pub(crate) struct Answer<T>(pub(crate) u64, pub(crate) anyhow::Result<T>);

impl<T: Any + Send> CallOutput for Answer<T> {
    #[inline]
    fn finish(self, tracker: Option<&Tracker>) -> anyhow::Result<()> {
        let Self(responder, answer) = self;
        answer.map(|reply| match tracker {
            Some(tracker) => tracker.reply(responder, reply),
            None => unwind::discard(reply),
        })
    }
}

/// An async handler's future, which may panic when it is polled and when it is dropped.
///
/// Its memory is kept for the thread's next future of the same type.
pub(crate) struct Running(Option<Slot>);

type Slot = Box<Box<dyn FutureSlot>>;

trait FutureSlot: Any + Send {
    fn poll(&mut self, cx: &mut Context<'_>, tracker: Option<&Tracker>)
    -> Poll<anyhow::Result<()>>;
    fn clear(&mut self);
}

impl<F: Future<Output: CallOutput> + Send + 'static> FutureSlot for Pin<Box<Option<F>>> {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        tracker: Option<&Tracker>,
    ) -> Poll<anyhow::Result<()>> {
        let future = self.as_mut().as_pin_mut().expect("it is polled while full");
        future.poll(cx).map(|output| output.finish(tracker))
    }

    fn clear(&mut self) {
        self.set(None);
    }
}

const MAX_SPARE_SLOTS: usize = 8;

thread_local! {
    /// Empty slots, the most recently used last.
    static SPARE_SLOTS: RefCell<Vec<Slot>> = const { RefCell::new(Vec::new()) };
}

impl Running {
    #[inline]
    fn new<F: Future<Output: CallOutput> + Send + 'static>(future: F) -> Self {
        let spare = SPARE_SLOTS.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            let fits = |slot: &dyn Any| slot.is::<Pin<Box<Option<F>>>>();
            let at = spares.iter().rposition(|slot| fits(&***slot))?;
            Some(spares.swap_remove(at))
        });
        let new = || Box::new(Box::new(Box::pin(None::<F>)) as _);
        let mut slot = spare.ok().flatten().unwrap_or_else(new);
        let typed = (&mut **slot as &mut dyn Any).downcast_mut::<Pin<Box<Option<F>>>>();
        typed.expect("it was chosen by type").set(Some(future));
        Self(Some(slot))
    }

    #[inline]
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        tracker: Option<&Tracker>,
    ) -> Poll<CallResult> {
        let slot = self.0.as_mut().expect("only `drop` takes it");
        match unwind::catch(|| slot.poll(cx, tracker)) {
            Ok(Poll::Pending) => Poll::Pending,
            Ok(Poll::Ready(Ok(()))) => Poll::Ready(CallResult::Done),
            Ok(Poll::Ready(Err(error))) | Err(error) => Poll::Ready(CallResult::Failed(error)),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Some(mut slot) = self.0.take() else {
            return;
        };
        unwind::contain("a destructor", || slot.clear());
        let _ = SPARE_SLOTS.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() == MAX_SPARE_SLOTS {
                spares.remove(0);
            }
            spares.push(slot);
        });
    }
}

/// Makes a handler that several threads may reach take its calls one at a time.
pub(crate) fn exclusive<E: ?Sized>(
    handler: impl FnMut(&E) -> CallResult + Send,
) -> impl Fn(&E) -> CallResult + Send + Sync {
    let (handler, lock) = (Mutex::new(handler), Actor::new());
    move |event| {
        let held = handler.try_lock().or_else(|| {
            let _waiting = graph::wait_for_lock(lock)?;
            let _held_up = graph::pumping_is_held_up(true);
            Some(handler.lock())
        });
        let Some(mut handler) = held else {
            return CallResult::Failed(anyhow!(
                "this `FnMut` handler is in a call that waits for this one"
            ));
        };
        let _role = lock.play();
        handler(event)
    }
}
