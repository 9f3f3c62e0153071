//! The records in the body of a frame.

use crate::store::{Headers, RawEntry};

const KEY: u8 = 1;
const HEADERS: u8 = 2;
const VALUE: u8 = 4;

/// A record, borrowed from the body of its frame.
pub(crate) struct Parts<'a> {
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) headers: Headers,
    pub(crate) value: Option<&'a [u8]>,
}

/// How many bytes `write` appends.
#[inline]
pub(crate) fn len(entry: &RawEntry<'_>) -> usize {
    let number = |number: usize| (number | 1).ilog2() as usize / 7 + 1;
    let field = |bytes: &[u8]| number(bytes.len()) + bytes.len();
    let mut len = 1 + entry.key.map_or(0, field) + entry.value.map_or(0, field);
    if !entry.headers.is_empty() {
        let header = |(name, value): (&str, &[u8])| field(name.as_bytes()) + field(value);
        len += number(entry.headers.len()) + entry.headers.iter().map(header).sum::<usize>();
    }
    len
}

#[inline]
pub(crate) fn write(entry: &RawEntry<'_>, out: &mut Vec<u8>) {
    let flag = |has: bool, flag: u8| if has { flag } else { 0 };
    let has_headers = !entry.headers.is_empty();
    let flags = flag(entry.key.is_some(), KEY) | flag(entry.value.is_some(), VALUE);
    out.push(flags | flag(has_headers, HEADERS));
    if let Some(key) = entry.key {
        put_field(out, key);
    }
    if has_headers {
        put_number(out, entry.headers.len());
        for (name, value) in entry.headers.iter() {
            put_field(out, name.as_bytes());
            put_field(out, value);
        }
    }
    if let Some(value) = entry.value {
        put_field(out, value);
    }
}

/// Takes one record off the front of `body`. `None` if it is malformed.
#[inline(always)]
pub(crate) fn take<'a>(body: &mut &'a [u8]) -> Option<Parts<'a>> {
    let flags = *body.split_off_first()?;
    if flags & !(KEY | HEADERS | VALUE) != 0 {
        return None;
    }
    // Separate variables stay in registers. A `Parts` that was filled in would be copied in memory.
    let (mut key, mut headers, mut value) = (None, Headers::new(), None);
    if flags & KEY != 0 {
        key = Some(take_field(body)?);
    }
    if flags & HEADERS != 0 {
        (headers, *body) = take_headers(body)?;
    }
    if flags & VALUE != 0 {
        value = Some(take_field(body)?);
    }
    Some(Parts {
        key,
        headers,
        value,
    })
}

/// Whether `body` is exactly `count` records.
pub(crate) fn are_well_formed(mut body: &[u8], count: u64) -> bool {
    (0..count).all(|_| take(&mut body).is_some()) && body.is_empty()
}

#[inline(never)]
fn take_headers(mut rest: &[u8]) -> Option<(Headers, &[u8])> {
    let body = &mut rest;
    let count = take_number(body)?;
    let header = |_| Some((str::from_utf8(take_field(body)?).ok()?, take_field(body)?));
    let headers = (0..count).map(header).collect::<Option<_>>()?;
    Some((headers, rest))
}

#[inline]
fn put_field(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len());
    out.extend_from_slice(bytes);
}

#[inline]
fn take_field<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take_number(body)?;
    body.split_off(..len)
}

#[inline]
fn put_number(out: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Four bytes hold any length that fits in a frame.
#[inline]
fn take_number(body: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for shift in [0, 7, 14, 21] {
        let byte = *body.split_off_first()?;
        number |= usize::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}
