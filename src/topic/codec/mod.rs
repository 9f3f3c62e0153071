//! How events become bytes, for the stores that keep bytes.

#[cfg_attr(
    not(any(feature = "disk", feature = "kafka")),
    allow(dead_code, reason = "only those stores keep bytes")
)]
pub(super) mod coded;
#[cfg(feature = "serde")]
mod fingerprint;
#[cfg(feature = "serde")]
mod formats;
mod measure;

use std::sync::Arc;

use anyhow::{Result, bail};

#[cfg(feature = "serde")]
pub(crate) use self::formats::{Json, Postcard};
pub(crate) use self::measure::measure;

/// Turns events into bytes and back. The memory store calls it only to measure events for
/// [`retain_bytes`](crate::TopicBuilder::retain_bytes).
///
/// An error or a panic in `encode` or `check` refuses the publish. One in `decode` makes the record
/// a dead letter, as bytes.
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

    /// Checks at each publish that what `encode` wrote reads back equal to the event. The default
    /// accepts everything.
    ///
    /// # Errors
    /// If it does not. The publish is then refused.
    fn check(&self, _event: &E, _encoded: &[u8]) -> Result<()> {
        Ok(())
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

            fn check(&self, event: &E, encoded: &[u8]) -> Result<()> {
                (**self).check(event, encoded)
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
    #[inline]
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(bytes.to_vec())
    }
}

impl FromBytes for String {
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(str::from_utf8(bytes)?.to_owned())
    }
}

/// The methods that choose a codec, for a builder with a `codec` field.
macro_rules! codec_methods {
    ($builder:ident) => {
        impl<E: crate::event::Event> $builder<E> {
            /// Stores events with this codec. Disk and Kafka need one.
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

            /// Stores events in the compact binary `postcard` format. It stores no names or types,
            /// so after any change to the event's type, old records may decode to wrong values with
            /// no error. Use [`json`](Self::json) for a type that may change.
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
