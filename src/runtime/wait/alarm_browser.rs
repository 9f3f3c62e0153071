//! Wakes tasks at their deadlines, with JavaScript's `setTimeout`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::task::Waker;

use gloo_timers::callback::Timeout;

use crate::runtime::sync::next_id;
use crate::runtime::time::Instant;

/// `setTimeout` takes any longer delay for none. A task that is woken early sets another alarm.
const MAX_MILLIS: u128 = i32::MAX as u128;

thread_local!(static PENDING: RefCell<HashMap<u64, Timeout>> = RefCell::default());

pub(super) fn cancel(ticket: u64) {
    drop(PENDING.with_borrow_mut(|pending| pending.remove(&ticket)));
}

/// Returns a ticket to cancel it with.
pub(super) fn schedule(due: Instant, waker: &Waker) -> u64 {
    let (ticket, waker) = (next_id(), waker.clone());
    let left = due.saturating_duration_since(Instant::now());
    let millis = left.as_micros().div_ceil(1000).min(MAX_MILLIS);
    let timeout = Timeout::new(millis as u32, move || {
        cancel(ticket);
        super::wake(waker);
    });
    PENDING.with_borrow_mut(|pending| pending.insert(ticket, timeout));
    ticket
}
