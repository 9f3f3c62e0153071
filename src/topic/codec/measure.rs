//! How large an event is, for `retain_bytes` in memory.

use std::any::{Any, TypeId, type_name};
use std::sync::Arc;

use super::Codec;
use crate::store::memory::Measure;
use crate::store::{Result, Scratch, TopicError};

/// Measures text and bytes by their length, and any other event that owns memory by its encoding.
pub(crate) fn measure<E: Any>(codec: Option<&Arc<dyn Codec<E>>>) -> Result<Measure<E>> {
    if !std::mem::needs_drop::<E>() {
        return Ok(Box::new(|_| 0));
    }
    if [TypeId::of::<String>(), TypeId::of::<Vec<u8>>()].contains(&TypeId::of::<E>()) {
        return Ok(Box::new(|event| {
            let event: &dyn Any = event;
            let text = event.downcast_ref().map(String::len);
            text.or(event.downcast_ref().map(Vec::<u8>::len))
                .unwrap_or(0)
        }));
    }
    let Some(codec) = codec.cloned() else {
        let problem = format!(
            "memory cannot measure a `{}` without a codec; add one such as `.json()`, or use \
             `retain_records`",
            type_name::<E>()
        );
        return Err(TopicError::invalid("retain_bytes", problem));
    };
    Ok(Box::new(move |event| {
        codec.encoded(event).map_or_else(
            || {
                // Memory keeps an event that has no encoding. It counts as far as it got.
                let mut out = Scratch::take();
                let _ = codec.encode(event, &mut out);
                out.len()
            },
            <[u8]>::len,
        )
    }))
}
