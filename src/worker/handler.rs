use std::sync::Arc;

pub(crate) const NO_RUNTIME: &str = "an async handler needs a tokio runtime: subscribe from inside \
    one, or name one with `.dispatcher(Tokio::new(handle))`";

/// What a handler returns: `()` or `anyhow::Result<()>`.
///
/// The trait is sealed: with one kind of `Result`, `?` in a closure needs no annotation.
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    label = "a handler returns `()` or `anyhow::Result<()>`",
    note = "end the last expression with `;`, or with `?; Ok(())` if it can fail",
    note = "if this is a future, use `subscribe_async`"
)]
pub trait Outcome: IntoResult {}

pub trait IntoResult {
    #[doc(hidden)]
    fn into_result(self) -> anyhow::Result<()>;
}

/// Names the never type, which a closure that only panics returns.
type Never = <fn() -> ! as Returns>::Type;

pub trait Returns {
    type Type;
}

impl<T> Returns for fn() -> T {
    type Type = T;
}

impl Outcome for () {}
impl Outcome for anyhow::Result<()> {}
impl Outcome for Never {}

impl IntoResult for () {
    #[inline(always)]
    fn into_result(self) -> anyhow::Result<()> {
        Ok(())
    }
}

impl IntoResult for anyhow::Result<()> {
    #[inline(always)]
    fn into_result(self) -> anyhow::Result<()> {
        self
    }
}

impl IntoResult for Never {
    fn into_result(self) -> anyhow::Result<()> {
        self
    }
}

/// A function or closure that takes `&E`, and returns `()` or `anyhow::Result<()>`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler of `{E}`",
    label = "a handler takes one `&{E}`, and returns `()` or `anyhow::Result<()>`",
    note = "write `|event| {{ .. }}`, or name a `fn(event: &{E})`",
    note = "to change captured state use `subscribe_mut`, and to await use `subscribe_async`"
)]
pub trait Handler<E: ?Sized>: Fn(&E) -> <Self as Handler<E>>::Out + Send + Sync + 'static {
    /// What the handler returns.
    type Out: Outcome;
}

impl<E: ?Sized, F, O> Handler<E> for F
where
    F: Fn(&E) -> O + Send + Sync + 'static,
    O: Outcome,
{
    type Out = O;
}

/// Makes the traits of the other closure shapes. With the result as an associated type, a call needs
/// only the event in its turbofish.
macro_rules! handler_shape {
    ($(#[$doc:meta])* $name:ident: $call:ident) => {
        $(#[$doc])*
        #[diagnostic::on_unimplemented(
            message = "`{Self}` is not a handler of `{E}`",
            label = "a handler takes one `&{E}`, and returns `()` or `anyhow::Result<()>`"
        )]
        pub trait $name<E: ?Sized>: $call(&E) -> <Self as $name<E>>::Out + Send + 'static {
            /// What the handler returns.
            type Out: Outcome;
        }

        impl<E: ?Sized, F: $call(&E) -> O + Send + 'static, O: Outcome> $name<E> for F {
            type Out = O;
        }
    };
}

handler_shape! {
    /// A [`Handler`] that may change its own state, and need not be `Sync`.
    HandlerMut: FnMut
}

handler_shape! {
    /// A [`Handler`] that is called once, and need not be `Sync`.
    HandlerOnce: FnOnce
}

/// A function or closure that takes `Arc<E>`, and returns a future of `()` or `anyhow::Result<()>`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an async handler of `{E}`",
    label = "an async handler takes one `Arc<{E}>`, and returns a future",
    note = "write `|event| async move {{ .. }}`, or name an `async fn(event: Arc<{E}>)`"
)]
pub trait AsyncHandler<E: ?Sized>:
    Fn(Arc<E>) -> <Self as AsyncHandler<E>>::Future + Send + Sync + 'static
{
    /// The future that the handler returns.
    type Future: Future<Output: Outcome> + Send + 'static;
}

impl<E: ?Sized, F, Fut> AsyncHandler<E> for F
where
    F: Fn(Arc<E>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: Outcome> + Send + 'static,
{
    type Future = Fut;
}

/// An async handler with state of its own. It is called for one event at a time.
///
/// ```
/// use std::sync::Arc;
///
/// struct Letters(usize);
///
/// impl typebus::Listener<String> for Letters {
///     async fn handle(&mut self, line: Arc<String>) -> anyhow::Result<()> {
///         self.0 += line.len();
///         Ok(())
///     }
/// }
/// ```
///
/// Pass it to `subscribe_listener`. On a topic of `T`, `E` is [`Record<T>`](crate::Record).
pub trait Listener<E: ?Sized>: Send + 'static {
    /// Handles one event. After a panic or a timeout, the state is as that call left it.
    ///
    /// # Errors
    /// An error fails the attempt, as any handler's does.
    fn handle(&mut self, event: Arc<E>) -> impl Future<Output = anyhow::Result<()>> + Send;
}

/// A listener as an async handler. Its worker makes one call at a time, so the lock is always free.
#[cfg(feature = "tokio")]
pub(crate) fn listen<E: Send + Sync + ?Sized + 'static>(
    listener: impl Listener<E>,
) -> impl AsyncHandler<E> {
    let listener = Arc::new(tokio::sync::Mutex::new(listener));
    move |event| {
        let listener = listener.clone();
        async move { listener.lock().await.handle(event).await }
    }
}
