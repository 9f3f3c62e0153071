use std::fmt;
use std::sync::Arc;

/// Named values that travel with a record, in the order they were added.
///
/// A name may repeat, as on Kafka. Cloning copies nothing, and empty headers allocate nothing.
/// Names that begin with `dlq.`, `bridge.` or `typebus.` are reserved for this crate.
///
/// ```
/// use typebus::Headers;
///
/// let headers = Headers::new().with("publisher", "checkout").with("trace", [0xff, 1]);
/// assert_eq!(headers.get_str("publisher"), Some("checkout"));
/// assert_eq!(headers.get("trace"), Some(&[0xff, 1][..]));
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Headers(Option<Arc<Vec<Header>>>);

type Header = (String, Vec<u8>);

impl Headers {
    /// No headers.
    pub const fn new() -> Self {
        Self(None)
    }

    /// These headers and one more.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        Arc::make_mut(self.0.get_or_insert_default()).push((name.into(), value.into()));
        self
    }

    /// The last value with this name.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        let (_, value) = self.all().iter().rfind(|(known, _)| known == name)?;
        Some(value)
    }

    /// The last value with this name, if it is UTF-8.
    pub fn get_str(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get(name)?).ok()
    }

    /// Every name and value.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &[u8])> {
        self.all().iter().map(|(name, value)| (&**name, &**value))
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.all().len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    fn all(&self) -> &[Header] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }
}

impl<N: Into<String>, V: Into<Vec<u8>>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let add = |headers: Self, (name, value)| headers.with(name, value);
        pairs.into_iter().fold(Self::new(), add)
    }
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |(name, value)| (name, String::from_utf8_lossy(value));
        f.debug_map().entries(self.iter().map(text)).finish()
    }
}
