//! Tests of `lease.rs` on real threads. They are small enough for Miri, and `.ci/sanitize` runs them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread;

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
