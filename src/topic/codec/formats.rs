//! The codecs that go through serde, and their check that an event reads back equal.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Codec;
use super::fingerprint::Fingerprint;
use crate::runtime::unwind;

pub(crate) struct Json;

impl<E: Serialize + DeserializeOwned> Codec<E> for Json {
    fn encode(&self, event: &E, out: &mut Vec<u8>) -> Result<()> {
        Ok(serde_json::to_writer(out, event)?)
    }

    fn check(&self, event: &E, encoded: &[u8]) -> Result<()> {
        let mut fingerprint = Fingerprint {
            human_readable: true,
            finite_only: false,
        };
        let Err(error) = compare(event, self.decode(encoded), fingerprint) else {
            return Ok(());
        };
        fingerprint.finite_only = true;
        match event.serialize(fingerprint) {
            Err(found) => bail!("it holds {found}, and JSON has only finite numbers"),
            Ok(_) => bail!(
                "{error:#}. JSON cannot tell `Some(None)` from `None`, nor untagged variants that \
                 look alike, and nests at most 127 deep"
            ),
        }
    }

    fn decode(&self, bytes: &[u8]) -> Result<E> {
        Ok(serde_json::from_slice(bytes)?)
    }

    fn decode_null(&self) -> Result<E> {
        self.decode(b"null")
    }
}

pub(crate) struct Postcard;

impl<E: Serialize + DeserializeOwned> Codec<E> for Postcard {
    fn encode(&self, event: &E, out: &mut Vec<u8>) -> Result<()> {
        postcard::to_io(event, out).context(POSTCARD_LIMITS)?;
        Ok(())
    }

    fn check(&self, event: &E, encoded: &[u8]) -> Result<()> {
        let fingerprint = Fingerprint {
            human_readable: false,
            finite_only: false,
        };
        compare(event, self.decode(encoded), fingerprint).context(POSTCARD_LIMITS)
    }

    fn decode(&self, bytes: &[u8]) -> Result<E> {
        // The format names no fields, so leftover bytes are the only sign of another type.
        match postcard::take_from_bytes(bytes)? {
            (event, []) => Ok(event),
            (_, rest) => bail!("{} bytes are left over", rest.len()),
        }
    }
}

const POSTCARD_LIMITS: &str = "postcard does not support `#[serde(tag)]`, `untagged`, `flatten`, \
    `skip_serializing_if` or `serde_json::Value`, for which use `.json()`";

fn compare<E: Serialize>(event: &E, decoded: Result<E>, fingerprint: Fingerprint) -> Result<()> {
    let decoded = decoded.context("it would not decode")?;
    let read_back = decoded.serialize(fingerprint);
    // A panic in the copy's destructor says nothing about the encoding.
    unwind::discard(decoded);
    let is_equal = event.serialize(fingerprint)? == read_back?;
    ensure!(is_equal, "it would read back as another value");
    Ok(())
}
