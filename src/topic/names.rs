//! The one rule for names, and the patterns that match them.

use crate::store::{Result, TopicError};

const MAX_LEN: usize = 249;
const DEAD_LETTER_SUFFIX: &str = ".dlq";
/// Begins the names of the empty topics that typebus keeps for itself.
const MARKER_PREFIX: &str = "__typebus-";

pub(crate) fn refused(name: &str, reason: impl Into<String>) -> TopicError {
    let name = name.chars().take(2 * MAX_LEN).collect();
    let reason = reason.into();
    TopicError::InvalidName { name, reason }
}

/// Checks the name of a topic or group.
pub(crate) fn check(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let reason = if name.is_empty() || name.len() > MAX_LEN {
        format!("a name is 1 to {MAX_LEN} characters long")
    } else if let Some(bad) = name.chars().find(|&c| !allowed(c)) {
        format!("it has {bad:?}, and only `A-Z a-z 0-9 . _ -` are allowed")
    } else if matches!(name, "." | "..") {
        "`.` and `..` are not names".to_owned()
    } else {
        return Ok(());
    };
    Err(refused(name, reason))
}

/// The topic that takes a group's dead letters.
pub(crate) fn dead_letter_topic(topic: &str, group: &str) -> Result<String> {
    let name = format!("{topic}.{group}{DEAD_LETTER_SUFFIX}");
    if name.len() > MAX_LEN {
        let reason = format!("a group's dead-letter topic may have at most {MAX_LEN} characters");
        return Err(refused(&name, reason));
    }
    Ok(name)
}

/// Every topic and group whose dead letters would go to `name`.
pub(crate) fn dead_letter_sources(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let stem = name.strip_suffix(DEAD_LETTER_SUFFIX).unwrap_or_default();
    let dots = stem.match_indices('.');
    dots.map(|(dot, _)| (&stem[..dot], &stem[dot + 1..]))
}

/// Begins the name of each of the group's start markers.
pub(crate) fn start_markers(group: &str) -> String {
    format!("{MARKER_PREFIX}started-{:08x}-", hash(group))
}

/// The topic whose existence says that `group` has started to read `pattern`.
pub(crate) fn start_marker(group: &str, pattern: &Glob) -> String {
    format!("{}{:08x}", start_markers(group), hash(&pattern.0))
}

pub(crate) fn is_marker(topic: &str) -> bool {
    topic.starts_with(MARKER_PREFIX)
}

/// It is stored, so it must never change.
fn hash(text: &str) -> u32 {
    murmur2::murmur2(text.as_bytes(), murmur2::KAFKA_SEED)
}

/// Segments between dots: `*` matches any one, and a final `>` one or more.
#[derive(Debug, Clone)]
pub(crate) struct Glob(String);

impl Glob {
    pub(crate) fn new(pattern: &str) -> Result<Self> {
        let stem = pattern.strip_suffix(".>").unwrap_or(pattern);
        let mut segments = stem.split('.').filter(|&segment| segment != "*");
        if pattern != ">" && segments.any(|segment| segment.contains(['*', '>'])) {
            let reason = "`*` stands for a whole segment, and `>` only for the last";
            return Err(refused(pattern, reason));
        }
        match check(&pattern.replace(['*', '>'], "_")) {
            Err(TopicError::InvalidName { reason, .. }) => Err(refused(pattern, reason)),
            _ => Ok(Self(pattern.to_owned())),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn matches(&self, topic: &str) -> bool {
        // A pattern that heard its own dead letters would fail on them for ever.
        if topic.ends_with(DEAD_LETTER_SUFFIX) || is_marker(topic) {
            return false;
        }
        let mut segments = topic.split('.');
        for wanted in self.0.split('.') {
            match (wanted, segments.next()) {
                (">", Some(_)) => return true,
                (_, Some(segment)) if wanted == "*" || wanted == segment => {}
                _ => return false,
            }
        }
        segments.next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::Glob;

    #[test]
    fn a_star_is_one_segment_and_an_arrow_is_the_rest() {
        let topics = ["a", "a.b", "a.b.c", "ab.c", "x.b", "a.g.dlq"];
        for (pattern, expected) in [
            ("a", &["a"][..]),
            ("*", &["a"]),
            ("a.*", &["a.b"]),
            ("*.b", &["a.b", "x.b"]),
            ("a.>", &["a.b", "a.b.c"]),
            ("*.*.>", &["a.b.c"]),
            (">", &topics[..5]),
        ] {
            let glob = Glob::new(pattern).unwrap();
            let matched: Vec<_> = topics.into_iter().filter(|t| glob.matches(t)).collect();
            assert_eq!(matched, expected, "{pattern}");
        }
    }

    #[test]
    fn a_wildcard_inside_a_segment_or_an_early_arrow_is_refused() {
        for pattern in ["", "a*", "a.b>", "a.>.b", ">.>", "a/*", "a.**"] {
            assert!(Glob::new(pattern).is_err(), "{pattern}");
        }
    }
}
