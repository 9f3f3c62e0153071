//! Looks at files while their owner may be changing them.

use std::path::Path;

use super::error::At;
use super::fs::Fs;
use super::{layout, topic};
use crate::store::Result;

/// A running owner removes, cuts and overwrites files under us. Only a failure that lasts is real.
pub(super) fn despite_owner<T>(mut look: impl FnMut() -> Result<T>) -> Result<T> {
    (0..8).fold(look(), |seen, _| seen.or_else(|_| look()))
}

/// What `look` finds in a topic's directory, or `None` if the topic is deleted meanwhile.
///
/// The name cannot tell that, since the owner may have made the topic again.
pub(super) fn unless_deleted<T>(
    fs: &dyn Fs,
    root: &Path,
    name: &str,
    look: impl Fn(&Path) -> Result<T>,
) -> Result<Option<T>> {
    let dir = layout::topic(root, name);
    despite_owner(|| {
        let is_replaced = match fs.watch(&dir).at("open", &dir) {
            Err(_) if !topic::exists(fs, root, name)? => return Ok(None),
            watching => watching?,
        };
        let seen = look(&dir);
        if is_replaced().at("open", &dir)? {
            return Ok(None);
        }
        seen.map(Some)
    })
}
