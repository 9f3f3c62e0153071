//! Opening a directory that a broker of this process is about to give up.
//!
//! Cancelling never waits, so a handler that captured a `Topic` drops that handle a moment after the
//! program has dropped its own. A reopen must not lose that race.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::catalog::Catalog;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::sync::{Mutex, thread};
use crate::runtime::time::Instant;
use crate::runtime::wait;

/// Nothing announces that a broker has turned out to be staying.
const LOOK_AGAIN: Duration = Duration::from_millis(1);

/// The newest broker of each directory.
static OWNERS: Mutex<Vec<(PathBuf, Weak<Catalog>)>> = Mutex::new(Vec::new());

pub(crate) fn note_owner(dir: &Path, catalog: &Arc<Catalog>) {
    if let Ok(dir) = dir.canonicalize() {
        let mut owners = OWNERS.lock();
        owners.retain(|(owned, owner)| *owned != dir && owner.strong_count() > 0);
        owners.push((dir, Arc::downgrade(catalog)));
    }
}

/// Returns once `dir` is free, or its owner is staying, or `limit` has run out.
pub(crate) fn wait_for_owner(dir: &Path, limit: Duration) {
    let Ok(dir) = dir.canonicalize() else {
        return;
    };
    let owners = OWNERS.lock();
    let owner = owners.iter().find(|(owned, _)| *owned == dir);
    let owner = owner.and_then(|(_, owner)| owner.upgrade());
    drop(owners);
    let Some(owner) = owner.filter(|owner| !owner.would_deadlock()) else {
        return;
    };
    let deadline = wait::deadline(limit);
    while may_be_leaving(&owner) && deadline.is_none_or(|end| Instant::now() < end) {
        thread::sleep(LOOK_AGAIN);
    }
}

/// In this order: a subscription is struck off only after its handler's handles are dropped.
fn may_be_leaving(owner: &Catalog) -> bool {
    let consumers = owner.state.consumers();
    consumers.iter().any(|control| control.is_cancelled()) || owner.leaving.load(SeqCst)
}
