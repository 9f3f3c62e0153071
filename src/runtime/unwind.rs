//! The panic policy: a panic in user code becomes an error, and goes no further.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs user code, and turns its panic into an error.
#[inline(always)]
pub(crate) fn catch<R>(user_code: impl FnOnce() -> R) -> anyhow::Result<R> {
    catch_unwind(AssertUnwindSafe(user_code)).map_err(describe)
}

/// Runs user code whose failure nobody can be handed, such as a hook, and logs its panic.
#[inline(always)]
pub(crate) fn contain(what: &'static str, user_code: impl FnOnce()) {
    if let Err(error) = catch(user_code) {
        log(what, &error);
    }
}

/// Drops a value whose destructor is user code.
#[inline(always)]
pub(crate) fn discard<T>(value: T) {
    if std::mem::needs_drop::<T>() {
        contain("a destructor", || drop(value));
    }
}

#[cold]
pub(crate) fn log(what: &'static str, error: &anyhow::Error) {
    // The collector of the log is user code too.
    let _ =
        catch(|| tracing::error!(target: "typebus", error = ?error.to_string(), "{what} panicked"));
}

#[cold]
fn describe(payload: Box<dyn Any + Send>) -> anyhow::Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
    let error = anyhow::anyhow!("panicked: {}", text.unwrap_or("(no message)"));
    // A payload whose own destructor panics could go on for ever, so the second one is leaked.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(second);
    }
    error
}
