//! Comparing two events by what they serialize, since an event need not be `PartialEq`.
//!
//! A fingerprint covers every value with its serde type, so it tells `None` from `Some(None)` and
//! `1u64` from `1i64`. It ignores the order within a sequence or map, because two equal hash sets
//! serialize in different orders and no format reorders anything.

use serde::ser::{self, Serialize, Serializer};
use serde_json::Error;

type Hashed = Result<u64, Error>;

#[derive(Clone, Copy)]
pub(super) struct Fingerprint {
    /// As the codec's format answers, since some types serialize differently by it.
    pub(super) human_readable: bool,
    /// Fails at NaN or infinity, in order to name the field that holds it.
    pub(super) finite_only: bool,
}

/// The serde types, as far as two values of one Rust type can differ in them.
#[derive(Clone, Copy)]
enum Kind {
    Bool = 1,
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    U128,
    F32,
    F64,
    Char,
    Text,
    Bytes,
    None,
    Some,
    Unit,
    Struct,
    Variant,
    Tuple,
    Sequence,
    Map,
}

/// Two rounds of SplitMix64's multiplication. It is one to one in each argument.
#[inline]
fn mix(seed: u64, value: u64) -> u64 {
    let mixed =
        (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ value).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 29)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 32)
}

#[inline]
fn of_bytes(kind: Kind, bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let last = rest
        .iter()
        .fold(1, |word, &byte| word << 8 | u64::from(byte));
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    mix(words.fold(kind as u64, mix), last)
}

#[inline]
fn of_variant(name: &str, index: u32) -> u64 {
    mix(of_bytes(Kind::Variant, name.as_bytes()), index.into())
}

impl Fingerprint {
    #[inline]
    fn of_float(self, kind: Kind, value: f64) -> Hashed {
        if self.finite_only && !value.is_finite() {
            return Err(ser::Error::custom(value));
        }
        // NaNs differ in bits that mean nothing.
        let value = if value.is_nan() { f64::NAN } else { value };
        Ok(mix(kind as u64, value.to_bits()))
    }

    #[inline]
    fn parts(self, hash: u64) -> Result<Parts, Error> {
        let (of, key) = (self, 0);
        Ok(Parts { of, hash, key })
    }
}

macro_rules! scalars {
    ($($method:ident($scalar:ty) as $kind:ident),+) => {$(
        #[inline]
        fn $method(self, value: $scalar) -> Hashed {
            Ok(mix(Kind::$kind as u64, value as u64))
        }
    )+};
}

type Name = &'static str;

impl Serializer for Fingerprint {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Parts;
    type SerializeTuple = Parts;
    type SerializeTupleStruct = Parts;
    type SerializeTupleVariant = Parts;
    type SerializeMap = Parts;
    type SerializeStruct = Parts;
    type SerializeStructVariant = Parts;

    scalars!(
        serialize_bool(bool) as Bool,
        serialize_char(char) as Char,
        serialize_i8(i8) as I8,
        serialize_i16(i16) as I16,
        serialize_i32(i32) as I32,
        serialize_i64(i64) as I64,
        serialize_u8(u8) as U8,
        serialize_u16(u16) as U16,
        serialize_u32(u32) as U32,
        serialize_u64(u64) as U64
    );

    fn serialize_i128(self, value: i128) -> Hashed {
        Ok(of_bytes(Kind::I128, &value.to_le_bytes()))
    }

    fn serialize_u128(self, value: u128) -> Hashed {
        Ok(of_bytes(Kind::U128, &value.to_le_bytes()))
    }

    #[inline]
    fn serialize_f32(self, value: f32) -> Hashed {
        self.of_float(Kind::F32, value.into())
    }

    #[inline]
    fn serialize_f64(self, value: f64) -> Hashed {
        self.of_float(Kind::F64, value)
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Hashed {
        Ok(of_bytes(Kind::Text, value.as_bytes()))
    }

    fn serialize_bytes(self, value: &[u8]) -> Hashed {
        Ok(of_bytes(Kind::Bytes, value))
    }

    fn serialize_none(self) -> Hashed {
        Ok(mix(Kind::None as u64, 0))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Hashed {
        Ok(mix(Kind::Some as u64, value.serialize(self)?))
    }

    fn serialize_unit(self) -> Hashed {
        Ok(mix(Kind::Unit as u64, 0))
    }

    fn serialize_unit_struct(self, name: Name) -> Hashed {
        Ok(of_bytes(Kind::Struct, name.as_bytes()))
    }

    fn serialize_unit_variant(self, name: Name, index: u32, _: Name) -> Hashed {
        Ok(of_variant(name, index))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Hashed {
        let name = of_bytes(Kind::Struct, name.as_bytes());
        Ok(mix(name, value.serialize(self)?))
    }

    fn serialize_newtype_variant<T>(self, name: Name, index: u32, _: Name, value: &T) -> Hashed
    where
        T: Serialize + ?Sized,
    {
        Ok(mix(of_variant(name, index), value.serialize(self)?))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts, Error> {
        self.parts(Kind::Sequence as u64)
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts, Error> {
        self.parts(Kind::Tuple as u64)
    }

    fn serialize_tuple_struct(self, name: Name, _: usize) -> Result<Parts, Error> {
        self.parts(of_bytes(Kind::Struct, name.as_bytes()))
    }

    fn serialize_tuple_variant(
        self,
        name: Name,
        index: u32,
        _: Name,
        _: usize,
    ) -> Result<Parts, Error> {
        self.parts(of_variant(name, index))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts, Error> {
        self.parts(Kind::Map as u64)
    }

    #[inline]
    fn serialize_struct(self, name: Name, _: usize) -> Result<Parts, Error> {
        self.parts(of_bytes(Kind::Struct, name.as_bytes()))
    }

    fn serialize_struct_variant(
        self,
        name: Name,
        index: u32,
        _: Name,
        _: usize,
    ) -> Result<Parts, Error> {
        self.parts(of_variant(name, index))
    }

    fn is_human_readable(&self) -> bool {
        self.human_readable
    }
}

/// The fingerprint of a value's fields or elements so far.
pub(super) struct Parts {
    of: Fingerprint,
    hash: u64,
    /// Of the map's key whose value comes next.
    key: u64,
}

impl Parts {
    #[inline]
    fn in_order<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.hash = mix(self.hash, value.serialize(self.of)?);
        Ok(())
    }

    #[inline]
    fn in_any_order<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        let entry = mix(self.key, value.serialize(self.of)?);
        self.hash = self.hash.wrapping_add(entry);
        Ok(())
    }

    fn as_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.key = key.serialize(self.of)?;
        Ok(())
    }

    #[inline]
    fn named<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Result<(), Error> {
        self.hash ^= of_bytes(Kind::Text, name.as_bytes());
        let located = |error| ser::Error::custom(format_args!("{error} in `{name}`"));
        self.in_order(value).map_err(located)
    }
}

macro_rules! compound {
    ($($kind:ident { $($method:ident($($name:ident)?) => $add:ident),+ })+) => {$(
        impl ser::$kind for Parts {
            type Ok = u64;
            type Error = Error;

            $(#[inline]
            fn $method<T>(&mut self, $($name: Name,)? value: &T) -> Result<(), Error>
            where
                T: Serialize + ?Sized,
            {
                self.$add($($name,)? value)
            })+

            #[inline]
            fn end(self) -> Hashed {
                Ok(self.hash)
            }
        }
    )+};
}

compound! {
    SerializeSeq { serialize_element() => in_any_order }
    SerializeTuple { serialize_element() => in_order }
    SerializeTupleStruct { serialize_field() => in_order }
    SerializeTupleVariant { serialize_field() => in_order }
    SerializeMap { serialize_key() => as_key, serialize_value() => in_any_order }
    SerializeStruct { serialize_field(name) => named }
    SerializeStructVariant { serialize_field(name) => named }
}
