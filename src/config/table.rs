//! Reading config as people type it. Every config is a flat table of keys with scalar values.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::{self, Deserializer, MapAccess};

use super::{ConfigError, shorten};

/// The problem with a value whose exact spelling matters.
pub(crate) const NOT_TEXT: &str =
    "arrived as a number or a boolean, which may have changed its spelling; quote it";

/// A config that is filled key by key.
pub(crate) trait Table: Default {
    const NAME: &'static str;
    const KEYS: &'static [&'static str];

    /// Reads the value of `key`, which is one of `KEYS`.
    fn read<'de, M: MapAccess<'de>>(
        &mut self,
        key: &'static str,
        map: &mut M,
    ) -> Result<(), M::Error>;

    fn validate(&self) -> Result<(), ConfigError>;
}

/// Fills in `Table::KEYS` and `Table::read`. Each key is a field, set from the scalar `value` or, after
/// an `@`, filled by a seed.
macro_rules! keys {
    (|$value:ident| $($keys:tt)+) => {
        keys! { |_config, $value| $($keys)+ }
    };
    (|$config:ident, $value:ident| $($key:ident = $read:expr;)+ $(@$nested:ident = $seed:expr;)?) => {
        const KEYS: &'static [&'static str] = &[$(stringify!($key),)+ $(stringify!($nested))?];

        fn read<'de, M: serde::de::MapAccess<'de>>(
            &mut self,
            key: &'static str,
            map: &mut M,
        ) -> Result<(), M::Error> {
            $(if key == stringify!($nested) {
                return map.next_value_seed($seed(&mut self.$nested));
            })?
            crate::config::Value::read(key, map, |$value| {
                let $config = &mut *self;
                $(if key == stringify!($key) {
                    $config.$key = $read;
                })+
                Ok(())
            })
        }
    };
}
pub(crate) use keys;

pub(crate) fn deserialize<'de, T: Table, D: Deserializer<'de>>(source: D) -> Result<T, D::Error> {
    source.deserialize_struct(T::NAME, T::KEYS, TableVisitor(PhantomData))
}

/// Whether two words differ only in case, spaces, `-` and `_`.
fn same_word(a: &str, b: &str) -> bool {
    let letters = |word: &str| -> String {
        let kept = word
            .chars()
            .filter(|c| !c.is_whitespace() && !matches!(c, '-' | '_' | '\u{feff}'));
        kept.map(|c| c.to_ascii_lowercase()).collect()
    };
    letters(a) == letters(b)
}

struct TableVisitor<T>(PhantomData<T>);

impl<'de, T: Table> de::Visitor<'de> for TableVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a table with any of the keys {}", T::KEYS.join(", "))
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<T, M::Error> {
        let refuse = |key: &str, problem: &str| de::Error::custom(ConfigError::new(key, problem));
        let (mut table, mut seen) = (T::default(), Vec::new());
        while let Some(typed) = map.next_key::<String>()? {
            let Some(&key) = T::KEYS.iter().find(|key| same_word(key, &typed)) else {
                let problem = format!("unknown key; expected one of {}", T::KEYS.join(", "));
                return Err(refuse(&typed, &problem));
            };
            if seen.contains(&key) {
                return Err(refuse(key, "it is given twice"));
            }
            seen.push(key);
            table.read(key, &mut map)?;
        }
        table.validate().map_err(de::Error::custom)?;
        Ok(table)
    }
}

/// A scalar as text, which is how the environment gives it anyway.
pub(crate) struct Value {
    key: &'static str,
    text: String,
    /// Whether the source gave text, rather than something that it had parsed.
    is_verbatim: bool,
}

impl Value {
    /// Reads the value of `key` and hands it to `set`. A null leaves the default.
    pub(crate) fn read<'de, M: MapAccess<'de>>(
        key: &'static str,
        map: &mut M,
        set: impl FnOnce(Self) -> Result<(), ConfigError>,
    ) -> Result<(), M::Error> {
        match map.next_value_seed(Scalar(key))? {
            Some(value) => set(value).map_err(de::Error::custom),
            None => Ok(()),
        }
    }

    pub(crate) fn text(&self) -> &str {
        self.text.trim()
    }

    /// As `text`, for a setting in which `2024.10` and `2024.1` differ.
    pub(crate) fn quoted_text(&self) -> Result<&str, ConfigError> {
        match self.is_verbatim {
            true => Ok(self.text()),
            false => Err(ConfigError::new(self.key, format!("it {NOT_TEXT}"))),
        }
    }

    pub(crate) fn refuse(&self, expected: impl fmt::Display) -> ConfigError {
        ConfigError::new(
            self.key,
            format!("got {:?}; expected {expected}", shorten(&self.text)),
        )
    }

    pub(crate) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, ConfigError> {
        let chosen = choices.iter().find(|(name, _)| same_word(name, &self.text));
        chosen.map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            self.refuse(format_args!("one of {}", names.join(", ")))
        })
    }

    /// A whole number in `min..=max`.
    pub(crate) fn number<T>(&self, min: T, max: T) -> Result<T, ConfigError>
    where
        T: std::str::FromStr + PartialOrd + fmt::Display,
    {
        let number = self.text().replace('_', "").parse().ok();
        let number = number.filter(|number| min <= *number && *number <= max);
        number.ok_or_else(|| self.refuse(format_args!("a whole number from {min} to {max}")))
    }

    pub(crate) fn duration(&self) -> Result<Duration, ConfigError> {
        let text = self.text().to_lowercase().replace('\u{a0}', " ");
        // humantime takes a bare 0, and reads `M` as months where lower case would make minutes.
        let ambiguous = !text.contains(char::is_alphabetic) || self.text().ends_with('M');
        // Within these bounds no sum comes near `u64::MAX` seconds, where humantime panics.
        let modest = text.len() <= 64
            && text
                .split(|c: char| !c.is_ascii_digit() && c != ' ')
                .all(|digits| digits.replace(' ', "").len() <= 10);
        let parsed = (modest && !ambiguous)
            .then(|| humantime::parse_duration(&text).ok())
            .flatten();
        parsed.ok_or_else(|| {
            self.refuse("a duration with its unit, such as \"500ms\", \"2s\" or \"5min\"")
        })
    }
}

struct Scalar(&'static str);

impl<'de> de::DeserializeSeed<'de> for Scalar {
    type Value = Option<Value>;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Self::Value, D::Error> {
        source.deserialize_any(self)
    }
}

macro_rules! as_text {
    ($is_verbatim:literal: $($visit:ident($scalar:ty)),+) => {$(
        fn $visit<E>(self, value: $scalar) -> Result<Self::Value, E> {
            Ok(Some(Value { key: self.0, text: value.to_string(), is_verbatim: $is_verbatim }))
        }
    )+};
}

impl<'de> de::Visitor<'de> for Scalar {
    type Value = Option<Value>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "one word, number or duration for the setting {:?}",
            self.0
        )
    }

    as_text!(true: visit_str(&str));
    as_text!(false: visit_bool(bool), visit_f64(f64), visit_i64(i64), visit_u64(u64));
    as_text!(false: visit_i128(i128), visit_u128(u128));

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_some<D: Deserializer<'de>>(self, source: D) -> Result<Self::Value, D::Error> {
        source.deserialize_any(self)
    }
}
