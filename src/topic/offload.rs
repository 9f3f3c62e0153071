//! Calling a store from async code, without blocking the runtime's thread.

use std::sync::Arc;

use crate::runtime::sync::{Mutex, thread};
use crate::runtime::unwind;
use crate::runtime::wait::{Hold, Latch};
use crate::store::{Result, TopicError};
use crate::topic::broker::state::BrokerState;

/// A value whose methods may block, and which can be lent to another thread for one call.
///
/// If the caller's future is dropped, the value is not lost: the next use takes it back.
pub(crate) struct Offloaded<T> {
    value: Option<T>,
    loan: Option<Loan<T>>,
}

struct Loan<T> {
    /// The other thread holds this lock for the length of its call.
    value: Arc<Mutex<Option<T>>>,
    over: Arc<Latch>,
}

impl<T> Offloaded<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: Some(value),
            loan: None,
        }
    }

    /// The value. A call that was abandoned is waited for if it has begun, and otherwise never runs.
    #[inline]
    pub(crate) fn get(&mut self) -> &mut T {
        if let Some(loan) = self.loan.take() {
            self.value = loan.value.lock().take();
        }
        self.value.as_mut().expect("it is here or on loan")
    }

    /// As `get`, but `None` in place of a wait.
    pub(crate) fn try_get(&mut self) -> Option<&mut T> {
        if let Some(loan) = &self.loan {
            self.value = loan.value.try_lock()?.take();
            self.loan = None;
        }
        self.value.as_mut()
    }

    /// Looks at the value, after any call that is under way.
    pub(crate) fn inspect<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        let lent = self.loan.as_ref().map(|loan| loan.value.lock());
        let value = lent.as_deref().unwrap_or(&self.value);
        look(value.as_ref().expect("it is here or on loan"))
    }

    pub(crate) fn into_inner(mut self) -> T {
        self.get();
        self.value.expect("it was taken back")
    }

    /// The value, once an abandoned call is over.
    pub(crate) async fn returned(&mut self) -> &mut T {
        if let Some(loan) = &self.loan {
            loan.over.opened().await;
        }
        self.get()
    }
}

impl<T: Send + 'static> Offloaded<T> {
    /// Runs `call` on a pool for blocking work, or with no `broker` on this thread.
    ///
    /// A handler's call is still a handler's on the pool, so it may publish during shutdown.
    #[inline]
    pub(crate) async fn call<R: Send + 'static>(
        &mut self,
        broker: Option<&BrokerState>,
        call: impl FnOnce(&mut T) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        match (broker, self.returned().await) {
            (None, value) => call(value),
            (Some(broker), _) => {
                let outcome = self.lend(broker, call).await;
                self.get();
                outcome
            }
        }
    }

    /// Starts `call` on a pool for blocking work. Once the future is ready, `get` does not wait.
    pub(crate) fn lend<R: Send + 'static, F: FnOnce(&mut T) -> Result<R> + Send + 'static>(
        &mut self,
        broker: &BrokerState,
        call: F,
    ) -> impl Future<Output = Result<R>> + Send + use<T, R, F> {
        self.get();
        let (value, (hold, over)) = (Arc::new(Mutex::new(self.value.take())), Hold::new());
        let outcome = Arc::new(Mutex::new(None));
        let (lent, filled) = (value.clone(), outcome.clone());
        let handlers = broker.in_handler().then(|| broker.shared.clone());
        self.loan = Some(Loan {
            value,
            over: over.clone(),
        });
        spawn_blocking(move || {
            let _hold = hold;
            if let Some(value) = lent.lock().as_mut() {
                let call = || unwind::catch(|| call(value)).map_err(TopicError::other)?;
                *filled.lock() = Some(match handlers {
                    Some(shared) => shared.inside(call),
                    None => call(),
                });
            }
        });
        async move {
            over.opened().await;
            let outcome = outcome.lock().take();
            outcome.unwrap_or_else(|| Err(TopicError::other("a call to the store was abandoned")))
        }
    }
}

/// Tokio's own pool comes first, since its paused clock and its shutdown wait for work that has
/// started there.
fn spawn_blocking(work: impl FnOnce() + Send + 'static) {
    #[cfg(feature = "tokio")]
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        let work = Unstarted(Some(work));
        return drop(runtime.spawn_blocking(|| work.run()));
    }
    spawn_without_tokio(work);
}

fn spawn_without_tokio(work: impl FnOnce() + Send + 'static) {
    #[cfg(any(feature = "disk", feature = "kafka"))]
    blocking::unblock(work).detach();
    #[cfg(not(any(feature = "disk", feature = "kafka")))]
    work();
}

/// A runtime that is shutting down drops work that it has not started. This moves such work to the
/// other pool, so that the caller gets the store's answer and not a failure that never happened.
#[cfg(feature = "tokio")]
struct Unstarted<F: FnOnce() + Send + 'static>(Option<F>);

#[cfg(feature = "tokio")]
impl<F: FnOnce() + Send + 'static> Unstarted<F> {
    fn run(mut self) {
        self.0.take().expect("it is taken once")();
    }
}

#[cfg(feature = "tokio")]
impl<F: FnOnce() + Send + 'static> Drop for Unstarted<F> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take() {
            spawn_without_tokio(work);
        }
    }
}

/// Starts a call that may outlast its caller's deadline, and so must not hold up any pool.
pub(crate) fn on_new_thread<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<impl Future<Output = Result<T>>> {
    let (outcome, (hold, over)) = (Arc::new(Mutex::new(None)), Hold::new());
    let filled = outcome.clone();
    let work = move || {
        let (_hold, result) = (hold, call());
        *filled.lock() = Some(result);
    };
    let thread = thread::Builder::new().name("typebus store".into());
    thread.spawn(work).map_err(TopicError::other)?;
    Ok(async move {
        over.opened().await;
        let outcome = outcome.lock().take();
        outcome.unwrap_or_else(|| Err(TopicError::other("a call to the store panicked")))
    })
}
