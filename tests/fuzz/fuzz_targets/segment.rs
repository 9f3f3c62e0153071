//! Reads, repairs and salvages arbitrary segments: `cargo +nightly fuzz run segment`.
//!
//! The body is in `src/store/disk/fuzz.rs`, where it can reach the private reader.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| typebus::fuzz_segment(input));
