use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};

/// The bytes that order an event.
///
/// A key comes from any integer, string or byte string, borrowed or owned. An integer of up to 64
/// bits is 8 big-endian bytes whatever its type, a 128-bit one is 16, and signed ones are
/// sign-extended. An empty key is a key.
///
/// ```
/// use typebus::Key;
///
/// assert_eq!(Key::from(7u32), Key::from(7u64));
/// assert_eq!(Key::from("eu").as_bytes(), b"eu");
/// ```
#[derive(Clone)]
pub struct Key<'a>(Repr<'a>);

#[derive(Clone)]
enum Repr<'a> {
    Word([u8; 8]),
    Wide([u8; 16]),
    Bytes(Cow<'a, [u8]>),
}

impl Key<'_> {
    /// The key's bytes, as a topic stores them.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        match &self.0 {
            Repr::Word(bytes) => bytes,
            Repr::Wide(bytes) => bytes,
            Repr::Bytes(bytes) => bytes,
        }
    }

    /// The same key, borrowing nothing.
    #[inline]
    pub fn into_owned(self) -> Key<'static> {
        Key(match self.0 {
            Repr::Word(bytes) => Repr::Word(bytes),
            Repr::Wide(bytes) => Repr::Wide(bytes),
            Repr::Bytes(bytes) => Repr::Bytes(Cow::Owned(bytes.into_owned())),
        })
    }

    /// Its bytes as one number, if there are 8.
    #[inline(always)]
    pub(crate) fn as_word(&self) -> Option<u64> {
        match self.0 {
            Repr::Word(word) => Some(word),
            _ => self.as_bytes().try_into().ok(),
        }
        .map(u64::from_ne_bytes)
    }

    /// Which of `slots` this key belongs to, by the rule of Kafka's Java client.
    #[inline]
    pub(crate) fn slot(&self, slots: u32) -> u32 {
        (murmur2::murmur2(self.as_bytes(), murmur2::KAFKA_SEED) & 0x7fff_ffff) % slots
    }

    /// A hash whose high bits choose a shard. Nothing stores it, so it is free to be quick.
    #[inline(always)]
    pub(crate) fn spread(self) -> u32 {
        #[inline(never)]
        fn of_bytes(key: Key<'_>) -> u32 {
            key.as_bytes()
                .try_into()
                .map_or_else(|_| key.slot(1 << 31) << 1, of_word)
        }
        #[inline(always)]
        fn of_word(word: [u8; 8]) -> u32 {
            (u64::from_be_bytes(word).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
        }
        let Repr::Word(word) = self.0 else {
            return of_bytes(self);
        };
        // A word owns nothing, and dropping the key would be a call.
        std::mem::forget(self);
        of_word(word)
    }
}

macro_rules! key_from {
    ($($source:ty),+ => |$value:ident| $repr:expr) => {$(
        impl<'a> From<$source> for Key<'a> {
            #[inline]
            fn from($value: $source) -> Self {
                Key($repr)
            }
        }
    )+};
}

key_from!(u8, u16, u32, u64, usize => |n| Repr::Word((n as u64).to_be_bytes()));
key_from!(i8, i16, i32, i64, isize => |n| Repr::Word((n as i64).to_be_bytes()));
key_from!(u128, i128 => |n| Repr::Wide(n.to_be_bytes()));
key_from!(&'a str, &'a String => |text| Repr::Bytes(Cow::Borrowed(text.as_bytes())));
key_from!(&'a [u8], &'a Vec<u8> => |bytes| Repr::Bytes(Cow::Borrowed(bytes)));
key_from!(String => |text| Repr::Bytes(Cow::Owned(text.into_bytes())));
key_from!(Vec<u8> => |bytes| Repr::Bytes(Cow::Owned(bytes)));

impl<'a, const N: usize> From<&'a [u8; N]> for Key<'a> {
    fn from(bytes: &'a [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl<const N: usize> From<[u8; N]> for Key<'_> {
    fn from(bytes: [u8; N]) -> Self {
        // A UUID is the common case, and needs no allocation.
        match bytes.as_slice().try_into() {
            Ok(wide) => Key(Repr::Wide(wide)),
            Err(_) => bytes.to_vec().into(),
        }
    }
}

impl AsRef<[u8]> for Key<'_> {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl PartialEq for Key<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Repr::Word(own), Repr::Word(other)) => own == other,
            _ => self.as_bytes() == other.as_bytes(),
        }
    }
}

impl Eq for Key<'_> {}

impl Hash for Key<'_> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Most keys are integers, and a hasher takes a word much faster than a slice.
        match self.as_word() {
            Some(word) => state.write_u64(word),
            None => self.as_bytes().hash(state),
        }
    }
}

impl fmt::Debug for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key(b\"{}\")", self.as_bytes().escape_ascii())
    }
}

#[cfg(test)]
mod tests {
    use super::Key;

    #[test]
    fn integers_are_eight_big_endian_bytes_whatever_their_type() {
        assert_eq!(Key::from(7u8).as_bytes(), [0, 0, 0, 0, 0, 0, 0, 7]);
        assert_eq!(Key::from(7u32), Key::from(7i64));
        assert_eq!(Key::from(-1i8).as_bytes(), [0xff; 8]);
        assert_eq!(Key::from(7u128).as_bytes().len(), 16);
    }

    #[test]
    fn text_and_bytes_are_one_key_borrowed_or_owned() {
        assert_eq!(Key::from("ab"), Key::from(*b"ab"));
        assert_eq!(Key::from(String::from("ab")), Key::from(b"ab").into_owned());
        assert_eq!(Key::from([9; 16]), Key::from(vec![9; 16]));
    }

    #[test]
    fn slots_follow_the_java_client() {
        let java = |hash: i32| (hash & 0x7fff_ffff) as u32 % 1000;
        assert_eq!(Key::from("21").slot(1000), java(-973_932_308));
        assert_eq!(Key::from("foobar").slot(1000), java(-790_332_482));
    }
}
