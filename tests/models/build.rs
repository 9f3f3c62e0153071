fn main() {
    if cfg!(feature = "shuttle") {
        println!("cargo::rustc-cfg=shuttle");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
