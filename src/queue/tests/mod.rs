//! Tests of the memory that events live in. They are small enough for Miri, and `.ci/sanitize` runs
//! them where a wrong pointer, a race or a leak is reported.

mod publishing;
mod records;

use std::sync::{Arc, Mutex};

use crate::Event;

/// Enough events of 16 bytes to fill a small chunk or, outside Miri, several large ones.
const MANY: u32 = if cfg!(miri) { 20 } else { 2_000 };

/// Numbers, in the order that they were noted.
#[derive(Clone, Debug, Default)]
struct Notes(Arc<Mutex<Vec<u32>>>);

impl Notes {
    fn push(&self, note: u32) {
        self.0.lock().unwrap().push(note);
    }

    fn read(&self) -> Vec<u32> {
        self.0.lock().unwrap().clone()
    }

    fn sorted(&self) -> Vec<u32> {
        let mut notes = self.read();
        notes.sort_unstable();
        notes
    }
}

#[derive(Debug)]
struct Plain(u32);
impl Event for Plain {}

/// Notes its number when it is dropped. The number is on the heap, so a late use is seen too.
#[derive(Debug)]
struct Mortal {
    number: Box<u32>,
    dropped: Notes,
}

impl Mortal {
    fn new(number: u32, dropped: &Notes) -> Self {
        let (number, dropped) = (Box::new(number), dropped.clone());
        Self { number, dropped }
    }
}

impl Event for Mortal {}

impl Drop for Mortal {
    fn drop(&mut self) {
        self.dropped.push(*self.number);
    }
}

fn up_to(count: u32) -> Vec<u32> {
    (0..count).collect()
}
