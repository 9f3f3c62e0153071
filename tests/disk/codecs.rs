//! What a publish acknowledges reads back equal, or the publish is refused with the reason.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Debug;
use std::time::Duration;

use proptest::collection::{btree_map, hash_map, hash_set, vec};
use proptest::num::{f32 as single, f64 as double};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use typebus::{Event, Fsync, Reader, Topic, TopicBuilder, TopicError};

use crate::files::open_with;
use crate::suite::{assert_fails, take};

trait Data: Serialize + DeserializeOwned + Clone + Debug + PartialEq + Send + Sync + 'static {}
impl<T: Serialize + DeserializeOwned + Clone + Debug + PartialEq + Send + Sync + 'static> Data
    for T
{
}

/// Not `PartialEq`: the check must do without.
#[derive(Serialize, Deserialize)]
struct Holder<T> {
    field: T,
}
impl<T: Data> Event for Holder<T> {}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Json,
    Postcard,
}
use Format::{Json, Postcard};

struct Store<T> {
    reader: Reader<Holder<T>>,
    topic: Topic<Holder<T>>,
    _dir: tempfile::TempDir,
}

type Builder<T> = TopicBuilder<Holder<T>>;

impl<T: Data> Store<T> {
    fn new(format: Format) -> Self {
        Self::with(|topic| match format {
            Json => topic.json(),
            Postcard => topic.postcard(),
        })
    }

    fn with(codec: impl FnOnce(Builder<T>) -> Builder<T>) -> Self {
        let _dir = tempfile::tempdir().unwrap();
        let topic = codec(open_with(&_dir, Fsync::Never).topic("t"));
        let topic = topic.create().unwrap();
        let reader = topic.consumer().reader().unwrap();
        Self {
            reader,
            topic,
            _dir,
        }
    }

    /// What is read back, or why the publish was refused.
    fn round_trip(&mut self, field: T) -> Result<T, String> {
        let published = self.topic.publish(Holder { field });
        let read = self.reader.poll(2, Duration::ZERO).unwrap();
        assert_eq!(read.len(), usize::from(published.is_ok()));
        match published.map_err(TopicError::from) {
            Ok(_) => Ok(read[0].field.clone()),
            Err(TopicError::Encode { reason, .. }) => Err(reason),
            Err(other) => panic!("{other}"),
        }
    }
}

#[track_caller]
fn assert_refused<T: Data>(format: Format, value: T, because: &str) {
    let reason = Store::new(format).round_trip(value).unwrap_err();
    assert!(reason.contains(because), "{reason}");
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged {
    Paid { cents: u64 },
    Weighed { kilos: f32 },
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Small(u8),
    Signed(i64),
    Text(String),
    Letter(char),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sparse {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first: Option<u8>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    second: Vec<u8>,
    last: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flat {
    id: u8,
    #[serde(flatten)]
    rest: BTreeMap<String, u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Unit,
    New(i128),
    Pair(u8, String),
    Named { inner: Option<Box<Shape>> },
}

#[test]
fn json_keeps_computed_prices_to_the_bit() {
    let prices: Vec<_> = (0..10_000).map(|n| n as f64 / 100.0 * 1.19).collect();
    assert!(Store::new(Json).round_trip(prices.clone()) == Ok(prices));
}

#[test]
fn what_a_format_cannot_hold_is_refused_with_the_reason() {
    assert_refused(Json, f64::NAN, "NaN in `field`");
    assert_refused(Json, Some(f64::INFINITY), "inf in `field`");
    assert_refused(Json, Some(None::<u8>), "another value");
    assert_refused(Json, Untagged::Signed(1), "another value");
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    assert_refused(Json, deep, "recursion limit");
    assert_refused(Postcard, Tagged::Paid { cents: 1 }, "`#[serde(tag)]`");
    assert_refused(Postcard, json!({"a": 1}), "`serde_json::Value`");
    let (first, second, last) = (None, Vec::new(), 7);
    assert_refused(
        Postcard,
        Sparse {
            first,
            second,
            last,
        },
        "`skip_serializing_if`",
    );
    assert!(Store::new(Postcard).round_trip(f64::NAN).unwrap().is_nan());
}

#[test]
fn a_batch_stops_at_the_event_that_is_refused() {
    let mut store = Store::new(Json);
    let batch = [1.0, f64::NAN, 3.0].map(|field| Holder { field });
    let mut batch = Vec::from(batch);
    assert_fails!(
        store.topic.publish_batch(&mut batch),
        TopicError::Encode { .. }
    );
    assert_eq!((take(&mut store.reader, 1)[0].field, batch.len()), (1.0, 2));
}

#[test]
fn the_check_can_be_turned_off() {
    let mut store = Store::with(|topic| topic.check_on_publish(false).json());
    assert_eq!(store.round_trip(Some(None::<u8>)), Ok(None));
}

/// Every value reads back equal or is refused, and the formats that hold `all` of them refuse none.
#[track_caller]
fn assert_equal_or_refused<T: Data>(values: impl Strategy<Value = T>, all: &[Format]) {
    for format in [Json, Postcard] {
        let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let mut runner = TestRunner::new_with_rng(Config::default(), rng);
        let mut store = Store::new(format);
        for _ in 0..200 {
            let value = values.new_tree(&mut runner).unwrap().current();
            match store.round_trip(value.clone()) {
                // The second test is for NaN, which does not equal itself.
                Ok(read) if read == value || format!("{read:?}") == format!("{value:?}") => {}
                Err(_) if !all.contains(&format) => {}
                other => panic!("{format:?} made {other:?} of {value:?}"),
            }
        }
    }
}

#[test]
fn awkward_types_read_back_equal_or_are_refused() {
    let both = &[Json, Postcard];
    let finite =
        double::POSITIVE | double::NEGATIVE | double::NORMAL | double::SUBNORMAL | double::ZERO;
    assert_equal_or_refused((finite, single::NORMAL | single::SUBNORMAL), both);
    assert_equal_or_refused(prop::option::of((double::ANY, single::ANY)), &[Postcard]);
    assert_equal_or_refused(prop::option::of(double::ANY), &[Postcard]);
    assert_equal_or_refused(any::<(u128, i128, u64, i64, char, String)>(), both);
    assert_equal_or_refused(any::<Option<Option<Option<()>>>>(), &[Postcard]);
    assert_equal_or_refused(any::<Result<Option<u8>, Duration>>(), both);
    assert_equal_or_refused::<HashSet<u16>>(hash_set(any::<u16>(), 0..9), both);
    let sets = hash_map(any::<i8>(), hash_set(any::<char>(), 0..4), 0..5);
    assert_equal_or_refused::<HashMap<_, _>>(sets, both);
    assert_equal_or_refused(btree_map(any::<(u8, u8)>(), any::<u8>(), 0..3), &[Postcard]);

    let tagged = prop_oneof![
        any::<u64>().prop_map(|cents| Tagged::Paid { cents }),
        single::ANY.prop_map(|kilos| Tagged::Weighed { kilos }),
        Just(Tagged::Cancelled),
    ];
    assert_equal_or_refused(tagged, &[]);
    let untagged = prop_oneof![
        any::<u8>().prop_map(Untagged::Small),
        (-300..300i64).prop_map(Untagged::Signed),
        any::<String>().prop_map(Untagged::Text),
        any::<char>().prop_map(Untagged::Letter),
    ];
    assert_equal_or_refused(untagged, &[]);
    // Small numbers, so that a field is often mistaken for the one that was skipped.
    let sparse = (prop::option::of(0..3u8), vec(0..3u8, 0..4), 0..3u8);
    let sparse = sparse.prop_map(|(first, second, last)| Sparse {
        first,
        second,
        last,
    });
    assert_equal_or_refused(sparse, &[Json]);
    let key = prop::sample::select(&["id", "a", ""][..]).prop_map(String::from);
    let flat = btree_map(key, any::<u8>(), 0..3).prop_map(|rest| Flat { id: 1, rest });
    assert_equal_or_refused(flat, &[]);
    let leaf = prop_oneof![
        Just(Shape::Unit),
        any::<i128>().prop_map(Shape::New),
        any::<(u8, String)>().prop_map(|(a, b)| Shape::Pair(a, b)),
    ];
    let shapes = leaf.prop_recursive(4, 8, 1, |inner| {
        prop::option::of(inner.prop_map(Box::new)).prop_map(|inner| Shape::Named { inner })
    });
    assert_equal_or_refused(shapes, both);
    let documents = (finite, any::<i64>(), any::<String>());
    let documents = documents.prop_map(|(a, b, c)| json!({"a": [a, null], c: b}));
    assert_equal_or_refused(documents, &[Json]);
}

#[test]
fn json_reads_old_records_after_the_changes_that_the_docs_call_safe() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Before {
        price: u32,
        dropped: bool,
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct After {
        note: Option<String>,
        #[serde(alias = "price")]
        cents: i64,
    }
    let dir = tempfile::tempdir().unwrap();
    let old = open_with(&dir, Fsync::Never).topic("t").json().create();
    let (price, dropped) = (1251, true);
    let field = Before { price, dropped };
    old.unwrap().publish(Holder { field }).unwrap();
    let new = open_with(&dir, Fsync::Never).topic::<Holder<After>>("t");
    let mut reader = crate::suite::earliest(&new.json().open().unwrap())
        .reader()
        .unwrap();
    let (note, cents) = (None, 1251);
    assert_eq!(take(&mut reader, 1)[0].field, After { note, cents });
}
