//! Runtimes for the tests, and futures that a test polls by hand.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use tokio::runtime::{Builder, Runtime};

pub fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

pub fn workers(count: usize) -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(count).enable_time().build().unwrap()
}

/// Runs `test` as a task on a runtime of each shape.
pub fn on_each_runtime<F: Future<Output = ()> + Send + 'static>(test: impl Fn() -> F) {
    for runtime in [one_thread(), workers(1), workers(4)] {
        runtime.block_on(runtime.spawn(test())).unwrap();
    }
}

/// Polls a few times, since a call may yield before it looks at anything.
pub fn try_finish<F: Future + ?Sized>(mut future: Pin<&mut F>) -> Option<F::Output> {
    let mut cx = Context::from_waker(Waker::noop());
    (0..3).find_map(|_| match future.as_mut().poll(&mut cx) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    })
}

/// Subscribes with `runtime` as the current one, so that an async handler runs there.
pub fn entered<T>(runtime: &Runtime, subscribe: impl FnOnce() -> T) -> T {
    let _current = runtime.enter();
    subscribe()
}
