//! One subscription to every topic whose name matches.

use std::fmt;
use std::sync::Arc;

use crate::event::Event;
use crate::topic::codec::codec_methods;
use crate::topic::{Broker, Codec};

impl Broker {
    /// The topics whose names match `pattern`, those created later included.
    ///
    /// Between dots, `*` matches one segment and a final `>` one or more. Topics that this process
    /// knows to hold another type, and those whose names end in `.dlq`, never match.
    pub fn matching<E: Event>(&self, pattern: impl Into<String>) -> Pattern<E> {
        Pattern {
            broker: self.clone(),
            pattern: pattern.into(),
            codec: None,
        }
    }
}

/// The topics of type `E` whose names match a pattern, now or later. See [`Broker::matching`].
///
/// ```
/// use typebus::Broker;
///
/// let broker = Broker::in_memory();
/// let _all = broker.matching::<String>("logs.*").subscribe(|line| println!("{}", line.topic()))?;
/// broker.topic("logs.web").create()?.publish("started".to_owned())?;
/// # anyhow::Ok(())
/// ```
#[must_use = "call `subscribe` or `consumer`"]
pub struct Pattern<E> {
    pub(crate) broker: Broker,
    pub(crate) pattern: String,
    pub(crate) codec: Option<Arc<dyn Codec<E>>>,
}

codec_methods!(Pattern);

impl<E> fmt::Debug for Pattern<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pattern").field(&self.pattern).finish()
    }
}
