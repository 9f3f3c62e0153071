//! Retained events and requests.

use std::time::Duration;

use super::{
    FOREVER, Gate, Notes, Number, aside, check_on, check_queued, dawdle, publish, publish_aside,
};
use crate::dispatch::Inline;
use crate::runtime::sync::thread;
use crate::{Event, EventBus, PublishErrorKind, Request, RequestError, Subscription};

/// Guards the check that the snapshot still `holds` in `Core::offer`, `make_stale` before the copy
/// in `Registry::add`, and the wait in `Gated::call`.
#[test]
fn a_replay_has_no_gap_and_no_repeat_while_another_thread_publishes() {
    fn model(bus: &EventBus) {
        let (retained, seen) = (bus.retain::<Number>(1), Notes::default());
        publish(bus, 0..1);
        let publisher = publish_aside(bus, 1..4);
        dawdle(100);
        let note = seen.handler();
        let _late = retained.on().subscribe(move |number: &Number| {
            dawdle(20);
            note(number);
        });
        publisher.join().unwrap();
        bus.flush(FOREVER).unwrap();
        let seen = seen.read();
        assert!(
            !seen.is_empty() && [0, 1, 2, 3].ends_with(&seen),
            "{seen:?}"
        );
    }
    check_on(Inline, 4, model);
    check_queued(4, model);
}

struct Double(u32);
impl Event for Double {}
impl Request for Double {
    type Reply = u32;
}

/// Doubles each number, after a call of `first`.
fn respond(bus: &EventBus, first: impl Fn() + Send + Sync + 'static) -> Subscription {
    let responder = move |question: &Double| {
        first();
        Ok(2 * question.0)
    };
    bus.on().respond(responder).unwrap()
}

fn ask(bus: &EventBus, number: u32) -> thread::JoinHandle<Result<u32, RequestError>> {
    aside(bus, move |bus| bus.request(Double(number), FOREVER))
}

/// Guards `finish` in `Tracker::ended`.
#[test]
fn a_request_is_answered_or_refused_when_its_responder_ends() {
    fn model<const ABORTS: bool>(bus: &EventBus) {
        // It keeps each request, so only the responder's own delivery can end the wait.
        let _unread = bus.receiver::<Double>();
        let (responder, caller) = (respond(bus, || {}), ask(bus, 21));
        dawdle(100);
        match ABORTS {
            true => responder.abort(),
            false => responder.cancel(),
        }
        match caller.join().unwrap() {
            Ok(42) | Err(RequestError::NoResponder) => {}
            Err(RequestError::Dropped) if ABORTS => {}
            other => panic!("{other:?}"),
        }
    }
    for model in [model::<false>, model::<true>] {
        check_on(Inline, 2, model);
        check_queued(2, model);
    }
}

/// Guards the check of the `phase` in `Core::offer`.
#[test]
fn a_request_is_answered_or_refused_by_a_shutdown() {
    fn model(bus: &EventBus) {
        let _responder = respond(bus, || {});
        let callers = [(); 2].map(|()| ask(bus, 21));
        dawdle(100);
        bus.shutdown(FOREVER).unwrap();
        for caller in callers {
            match caller.join().unwrap() {
                Ok(42) | Err(RequestError::Refused(PublishErrorKind::Closed)) => {}
                other => panic!("{other:?}"),
            }
        }
    }
    check_on(Inline, 1, model);
    check_queued(1, model);
}

/// Guards `discard` in `Core::abort_at_deadline`.
#[test]
fn a_missed_deadline_ends_a_request_that_waits_behind_a_stuck_one() {
    check_queued(2, |bus| {
        let [entered, gate] = <[Gate; 2]>::default();
        let (inside, shut) = (entered.clone(), gate.clone());
        let _responder = respond(bus, move || {
            inside.open();
            shut.wait();
        });
        let first = ask(bus, 1);
        entered.wait();
        let second = ask(bus, 2);
        dawdle(100);
        bus.shutdown(Duration::ZERO).unwrap_err();
        match second.join().unwrap() {
            Err(RequestError::Dropped | RequestError::Refused(PublishErrorKind::Closed)) => {}
            other => panic!("{other:?}"),
        }
        gate.open();
        assert_eq!(first.join().unwrap().unwrap(), 2);
    });
}
