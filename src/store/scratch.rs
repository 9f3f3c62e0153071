//! Buffers that a thread uses again from one publish to the next.
//!
//! An allocator hands a large freed buffer back to the system, and faulting its pages in anew for
//! each batch costs more than writing the batch to a file.

use std::cell::RefCell;
use std::mem;
use std::ops::{Deref, DerefMut};

use crate::runtime::sync::thread_local;

/// A thread keeps no buffer larger than this, and no more of them than one publish needs.
const MAX_CAPACITY: usize = 1 << 20;
const MAX_SPARE: usize = 3;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer that starts empty, and goes back to its thread when it is dropped.
pub(crate) struct Scratch(Vec<u8>);

impl Scratch {
    #[inline]
    pub(crate) fn take() -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        Self(spare.ok().flatten().unwrap_or_default())
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if self.0.capacity() <= MAX_CAPACITY && spare.len() < MAX_SPARE {
                self.0.clear();
                spare.push(mem::take(&mut self.0));
            }
        });
    }
}

impl Deref for Scratch {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Scratch {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}
