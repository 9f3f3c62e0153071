//! Makes an expression of the README's first example, whose value is the statistics of its bus.

use std::{env, fs};

const README: &str = "../../../README.md";

fn main() {
    println!("cargo::rerun-if-changed={README}");
    let readme = fs::read_to_string(README).unwrap();
    let (_, rest) = readme.split_once("```rust").unwrap();
    let (example, _) = rest.split_once("```").unwrap();
    let file = format!("{}/readme.rs", env::var("OUT_DIR").unwrap());
    fs::write(file, format!("{{ {example} bus.stats() }}")).unwrap();
}
