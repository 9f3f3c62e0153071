//! How events become bytes, for the stores that keep bytes.

#[cfg_attr(
    not(any(feature = "disk", feature = "kafka")),
    allow(dead_code, reason = "only those stores keep bytes")
)]
pub(super) mod coded;

use std::sync::Arc;

use anyhow::{Result, bail};

/// Turns events into bytes and back. The memory store never calls it.
///
/// An error or a panic in `encode` refuses the publish. One in `decode` makes the record a dead
/// letter, as bytes.
///
/// ```
/// use typebus::{Broker, Codec, Event};
///
/// struct Celsius(i16);
/// impl Event for Celsius {}
///
/// struct BigEndian;
/// impl Codec<Celsius> for BigEndian {
///     fn encode(&self, event: &Celsius, out: &mut Vec<u8>) -> anyhow::Result<()> {
///         out.extend(event.0.to_be_bytes());
///         Ok(())
///     }
///     fn decode(&self, bytes: &[u8]) -> anyhow::Result<Celsius> {
///         Ok(Celsius(i16::from_be_bytes(bytes.try_into()?)))
///     }
/// }
///
/// let readings = Broker::in_memory().topic("readings").codec(BigEndian).create()?;
/// readings.publish(Celsius(21))?;
/// # anyhow::Ok(())
/// ```
pub trait Codec<E>: Send + Sync + 'static {
    /// Writes the event into `out`, which is empty.
    ///
    /// # Errors
    /// If the event has no encoding.
    fn encode(&self, event: &E, out: &mut Vec<u8>) -> Result<()>;

    /// The event's encoding, if the event already holds it. `encode` is then not called, which
    /// saves copying it. The default is `None`.
    fn encoded<'a>(&self, _event: &'a E) -> Option<&'a [u8]> {
        None
    }

    /// Reads an event from all of `bytes`.
    ///
    /// # Errors
    /// If they are not an event's encoding.
    fn decode(&self, bytes: &[u8]) -> Result<E>;

    /// The event that a null value stands for. Only other producers on Kafka write one.
    ///
    /// # Errors
    /// Unless overridden, always.
    fn decode_null(&self) -> Result<E> {
        bail!("the value is null")
    }
}

/// So that a codec can be chosen at run time, or shared between topics.
macro_rules! through {
    ($($pointer:ident),+) => {$(
        impl<E, C: Codec<E> + ?Sized> Codec<E> for $pointer<C> {
            fn encode(&self, event: &E, out: &mut Vec<u8>) -> Result<()> {
                (**self).encode(event, out)
            }

            fn encoded<'a>(&self, event: &'a E) -> Option<&'a [u8]> {
                (**self).encoded(event)
            }

            fn decode(&self, bytes: &[u8]) -> Result<E> {
                (**self).decode(bytes)
            }

            fn decode_null(&self) -> Result<E> {
                (**self).decode_null()
            }
        }
    )+};
}

through!(Box, Arc);

/// Text and bytes as they are.
pub(crate) struct Raw;

impl<E: AsRef<[u8]> + FromBytes> Codec<E> for Raw {
    fn encode(&self, event: &E, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(event.as_ref());
        Ok(())
    }

    fn encoded<'a>(&self, event: &'a E) -> Option<&'a [u8]> {
        Some(event.as_ref())
    }

    fn decode(&self, bytes: &[u8]) -> Result<E> {
        E::from_bytes(bytes)
    }
}

pub(crate) trait FromBytes: Sized {
    fn from_bytes(bytes: &[u8]) -> Result<Self>;
}

impl FromBytes for Vec<u8> {
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(bytes.to_vec())
    }
}

impl FromBytes for String {
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(str::from_utf8(bytes)?.to_owned())
    }
}

#[cfg(feature = "serde")]
pub(crate) struct Json;

#[cfg(feature = "serde")]
impl<E: serde::Serialize + serde::de::DeserializeOwned> Codec<E> for Json {
    fn encode(&self, event: &E, out: &mut Vec<u8>) -> Result<()> {
        Ok(serde_json::to_writer(out, event)?)
    }

    fn decode(&self, bytes: &[u8]) -> Result<E> {
        Ok(serde_json::from_slice(bytes)?)
    }

    fn decode_null(&self) -> Result<E> {
        self.decode(b"null")
    }
}

#[cfg(feature = "serde")]
pub(crate) struct Postcard;

#[cfg(feature = "serde")]
impl<E: serde::Serialize + serde::de::DeserializeOwned> Codec<E> for Postcard {
    fn encode(&self, event: &E, out: &mut Vec<u8>) -> Result<()> {
        postcard::to_io(event, out)?;
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Result<E> {
        // The format names no fields, so leftover bytes are the only sign of another type.
        match postcard::take_from_bytes(bytes)? {
            (event, []) => Ok(event),
            (_, rest) => bail!("{} bytes are left over", rest.len()),
        }
    }
}

/// The methods that choose a codec, for a builder with a `codec` field.
macro_rules! codec_methods {
    ($builder:ident) => {
        impl<E: crate::event::Event> $builder<E> {
            /// Stores events with this codec. Disk and Kafka need one; memory ignores it.
            pub fn codec(mut self, codec: impl crate::topic::Codec<E>) -> Self {
                self.codec = Some(std::sync::Arc::new(codec));
                self
            }
        }

        #[cfg(feature = "serde")]
        impl<E: crate::event::Event + serde::Serialize + serde::de::DeserializeOwned> $builder<E> {
            /// Stores events as JSON, which other programs can read and which tolerates new fields.
            pub fn json(self) -> Self {
                self.codec(crate::topic::codec::Json)
            }

            /// Stores events in the compact binary `postcard` format. It
            /// has no field names, so old records stop decoding if the type changes.
            pub fn postcard(self) -> Self {
                self.codec(crate::topic::codec::Postcard)
            }
        }

        impl $builder<String> {
            /// Stores the text as it is, in UTF-8.
            pub fn raw(self) -> Self {
                self.codec(crate::topic::codec::Raw)
            }
        }

        impl $builder<Vec<u8>> {
            /// Stores the bytes as they are.
            pub fn raw(self) -> Self {
                self.codec(crate::topic::codec::Raw)
            }
        }
    };
}
pub(crate) use codec_methods;
