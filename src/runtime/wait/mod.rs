//! Waiting. Every wait in the crate is a future, so threads, pools and runtimes share one code path.
//!
//! # Sleeping and waking
//!
//! A waiter reads a [`Signal`]'s generation, *then* checks its condition, then waits for the
//! generation to move. A notifier changes the condition, *then* moves the generation. A change that
//! falls between the check and the wait has therefore moved the generation already, and the wait
//! ends at once. Nothing polls on a timer, so a lost wake-up would show as a hang.
//!
//! Wakers may run a dispatcher's code, so they are called with no lock held.
//!
//! # With one thread
//!
//! In a browser nothing else happens while the thread is held, so a blocking wait has only its own
//! deadlines to wait for. `block_on` skips to each in turn, and never sleeps.

#[cfg_attr(
    not(all(target_family = "wasm", target_os = "unknown")),
    path = "alarm_thread.rs"
)]
#[cfg_attr(
    all(target_family = "wasm", target_os = "unknown"),
    path = "alarm_browser.rs"
)]
mod alarm;
pub(crate) mod graph;
mod list;
mod signal;
mod timer;

use std::cell::{Cell, OnceCell};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use async_task::Runnable;

pub(crate) use list::WaitList;
pub(crate) use signal::{Hold, Latch, Listener, Signal};
pub(crate) use timer::{Sleep, keeping_time, needs_alarm, sleep, sleep_until, wake_at};

use crate::runtime::sync::atomic::{AtomicBool, Ordering};
use crate::runtime::sync::{HAS_THREADS, Mutex, patience, spawn_named, thread, thread_local};
use crate::runtime::time::Instant;
use crate::runtime::unwind;

/// The moment `timeout` from now, or `None` if the clock cannot count that far.
pub(crate) fn deadline(timeout: Duration) -> Option<Instant> {
    /// With one thread even an endless wait needs a deadline, for `block_on` to skip to.
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    Instant::now().checked_add(match HAS_THREADS {
        true => timeout,
        false => timeout.min(CENTURY),
    })
}

/// The output of `work`, or `None` if `stop` is ready first. `work` wins a tie.
pub(crate) async fn unless<T>(stop: impl Future, work: impl Future<Output = T>) -> Option<T> {
    let (mut stop, mut work) = (pin!(stop), pin!(work));
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => stop.as_mut().poll(cx).map(|_| None),
    })
    .await
}

/// The output of `work`, or `None` at the deadline. The caller may be the task that pumps an inbox, so
/// its wait is recorded as holding up the pump.
pub(crate) async fn until<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = T>,
) -> Option<T> {
    let (mut timer, mut work, mut hold) = (
        sleep_until(deadline),
        pin!(work),
        graph::PumpHold::default(),
    );
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => hold.note(Pin::new(&mut timer).poll(cx).map(|()| None)),
    })
    .await
}

/// Lets whatever shares this thread go first.
pub(crate) async fn yield_now() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// How many async calls in a row may be ready at once before one yields.
const STEPS_PER_YIELD: u32 = 256;

thread_local!(static STEPS: Cell<u32> = const { Cell::new(0) });

/// Counts a step of an async call, and is pending every few hundred steps, so that a loop which
/// never has to wait still lets other tasks run. Call it before the step has any effect.
#[inline]
pub(crate) fn poll_cooperate(cx: &Context<'_>) -> Poll<()> {
    let steps = STEPS.with(|steps| steps.replace((steps.get() + 1) % STEPS_PER_YIELD));
    if steps + 1 < STEPS_PER_YIELD {
        return Poll::Ready(());
    }
    cx.waker().wake_by_ref();
    Poll::Pending
}

/// `poll_cooperate` as a future.
#[inline]
pub(crate) fn cooperate() -> impl Future<Output = ()> {
    poll_fn(|cx| poll_cooperate(cx))
}

/// Lets other threads run for a few microseconds, which is less than a sleep would take.
pub(crate) fn linger(time: Duration) {
    // Under a model checker there is no time to pass.
    if patience(1) > 0 {
        let start = Instant::now();
        while start.elapsed() < time {
            thread::yield_now();
        }
    }
}

/// A waker may run a dispatcher's or a runtime's code, whose panic must not reach the caller.
pub(crate) fn wake(waker: Waker) {
    unwind::contain("a waker", || waker.wake());
}

struct Parker {
    thread: thread::Thread,
    /// Kept apart from the thread's own token, which user code may use up.
    woken: AtomicBool,
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // Release: pairs with the swap in `block_on`.
        if !self.woken.swap(true, Ordering::Release) {
            self.thread.unpark();
        }
    }
}

/// Called when a thread is about to sleep in `block_on`. What it returns is dropped afterwards.
pub(crate) type BlockHook = Box<dyn Fn() -> Box<dyn Send>>;

thread_local! {
    /// Taken while in use, so that a nested wait cannot swallow the outer one's wake-up.
    static PARKER: Cell<Option<(Arc<Parker>, Waker)>> = const { Cell::new(None) };
    static ON_BLOCK: OnceCell<BlockHook> = const { OnceCell::new() };
}

/// Sets the hook for the rest of this thread's life.
pub(crate) fn on_block(hook: BlockHook) {
    ON_BLOCK.with(|cell| _ = cell.set(hook));
}

/// Runs `future` on this thread, which keeps the future's timers itself.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, mut output) = (pin!(future), None);
    block_until(&mut |cx| future.as_mut().poll(cx).map(|ready| output = Some(ready)));
    output.expect("it was ready")
}

/// Runs `future` with nobody waiting for it: on a new thread or, with no threads, on the event loop.
pub(crate) fn in_background(
    name: &str,
    future: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    if HAS_THREADS {
        return spawn_named(name, Box::new(|| block_on(future))).map(drop);
    }
    /// Runs the task when it is woken, which an alarm does from the event loop.
    struct Resume(Mutex<Option<Runnable>>);
    impl Wake for Resume {
        fn wake(self: Arc<Self>) {
            let task = self.0.lock().take();
            task.map(Runnable::run);
        }
    }
    let schedule = |task| {
        wake_at(
            Instant::now(),
            &Arc::new(Resume(Mutex::new(Some(task)))).into(),
        )
    };
    let (first, task) = async_task::spawn(future, schedule);
    task.detach();
    first.schedule();
    Ok(())
}

/// The part of `block_on` that is compiled once.
fn block_until(poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>) {
    let cached = PARKER.try_with(Cell::take).ok().flatten();
    let (parker, waker) = cached.unwrap_or_else(|| {
        let (thread, woken) = (thread::current(), AtomicBool::new(false));
        let parker = Arc::new(Parker { thread, woken });
        (parker.clone(), parker.into())
    });
    let (mut cx, mut skipped_to) = (Context::from_waker(&waker), None);
    while let (Poll::Pending, due) = timer::skipping_time(skipped_to, &waker, || poll(&mut cx)) {
        if !HAS_THREADS {
            if !parker.woken.swap(false, Ordering::Acquire) {
                assert!(
                    due.is_some(),
                    "this call would wait for ever on the only thread: use its async form"
                );
                skipped_to = due;
            }
            continue;
        }
        let mut blocked = None;
        while !parker.woken.swap(false, Ordering::Acquire) {
            if blocked.is_none() {
                let hooked = ON_BLOCK.try_with(|hook| hook.get().map(|hook| hook()));
                blocked = Some((hooked, graph::pumping_is_held_up(due.is_none())));
                // Those may have run a waker that used up this thread's token.
                continue;
            }
            match due.map(|due| due.saturating_duration_since(Instant::now())) {
                None => thread::park(),
                Some(Duration::ZERO) => break,
                Some(left) => thread::park_timeout(left),
            }
        }
    }
    let _ = PARKER.try_with(|cached| cached.set(Some((parker, waker))));
}
