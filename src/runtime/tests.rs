//! Tests of `lease.rs` and `confined.rs` on real threads. They are small enough for Miri, and
//! `.ci/sanitize` runs them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread;

use super::confined::Home;
use super::lease::{Leased, Threads};

type Cell = Leased<Box<u32>, ()>;

fn new_cell() -> (Arc<Threads<()>>, Cell) {
    let threads = Threads::<()>::new();
    let cell = Leased::empty(&threads);
    // A thread's first try only prepares it.
    assert!(threads.current().lease(&cell).is_none());
    (threads, cell)
}

fn set(threads: &Threads<()>, cell: &Cell, number: u32) -> Weak<Box<u32>> {
    let value = Arc::new(Box::new(number));
    let weak = Arc::downgrade(&value);
    cell.replace(Some(value));
    threads.collect();
    weak
}

#[test]
fn each_replaced_value_goes_with_its_own_lease() {
    let (threads, cell) = new_cell();
    let thread = threads.current();
    thread.prepare(&threads);
    let mut held = vec![(
        set(&threads, &cell, 0),
        thread.lease_for_inline(&cell).unwrap(),
    )];
    assert!(thread.lease_for_inline(&cell).is_none());
    for number in 1..8 {
        let value = set(&threads, &cell, number);
        held.push((value, thread.lease(&cell).unwrap()));
    }
    let last = set(&threads, &cell, 8);
    assert!(thread.lease(&cell).is_none(), "no note is left");
    for (number, (value, lease)) in (0..).zip(held) {
        assert_eq!((**lease, value.strong_count()), (number, 1));
        drop(lease);
        assert_eq!(value.strong_count(), 0);
    }
    assert_eq!(last.strong_count(), 1);
}

#[test]
fn readers_never_see_a_dropped_value_and_leave_none_behind() {
    const REPLACEMENTS: u32 = if cfg!(miri) { 30 } else { 2_000 };
    let ((threads, cell), is_over) = (new_cell(), AtomicBool::new(false));
    let values = thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let (thread, mut newest) = (threads.current(), 0);
                thread.prepare(&threads);
                while !is_over.load(Relaxed) {
                    if let Some(lease) = thread.lease(&cell) {
                        thread::yield_now();
                        assert!((newest..REPLACEMENTS).contains(&**lease));
                        newest = **lease;
                    }
                }
            });
        }
        let values = Vec::from_iter((0..REPLACEMENTS).map(|n| set(&threads, &cell, n)));
        is_over.store(true, Relaxed);
        values
    });
    let alive = values.iter().filter_map(|value| Some(**value.upgrade()?));
    assert_eq!(Vec::from_iter(alive), [REPLACEMENTS - 1]);
}

fn panics<R>(run: impl FnOnce() -> R) -> bool {
    catch_unwind(AssertUnwindSafe(run)).is_err()
}

#[test]
fn a_confined_value_is_reached_only_under_its_own_homes_loan() {
    let (home, other) = (Home::<u32>::new(), Home::<String>::new());
    let [(_first, first), (_second, second)] = [1, 10].map(|step| home.confine(step));
    let add = |sum: &mut u32, step: &mut u32| *sum += *step;
    let mut sum = 0;
    home.lend(&mut sum, || {
        assert!(other.lend(&mut String::new(), || panics(|| first.with(add))));
        thread::scope(|scope| {
            scope.spawn(|| assert!(panics(|| first.with(add))));
        });
        assert!(panics(|| other.lend(&mut String::new(), || panic!())));
        first.with(|sum, step| {
            assert!(panics(|| second.with(add)), "the context is in use");
            let nested = home.lend(sum, || (first.with(add), second.with(add)));
            assert_eq!(nested, (None, Some(())));
            add(sum, step);
        });
        second.with(add);
    });
    assert!(panics(|| first.with(add)), "the loan is over");
    assert_eq!(sum, 21);
}

#[test]
fn a_confined_value_goes_with_its_owner_but_not_while_it_is_in_use() {
    let (home, value) = (Home::<()>::new(), Rc::new(()));
    let [(idle_owner, idle), (busy_owner, busy)] = [(); 2].map(|()| home.confine(value.clone()));
    drop(idle_owner);
    assert_eq!(Rc::strong_count(&value), 2);
    home.lend(&mut (), || {
        assert_eq!(idle.with(|_, _| ()), None);
        let during = busy.with(|_, value| {
            drop(busy_owner);
            Rc::strong_count(value)
        });
        assert_eq!((during, Rc::strong_count(&value)), (Some(2), 1));
        assert_eq!(busy.with(|_, _| ()), None);
    });
    thread::spawn(move || drop((idle, busy))).join().unwrap();
}
