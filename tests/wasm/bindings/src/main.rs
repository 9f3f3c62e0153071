//! `bindings MODULE DIRECTORY` does what `wasm-bindgen --target nodejs` does, and builds much sooner.

fn main() -> anyhow::Result<()> {
    let [_, module, directory] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: bindings MODULE DIRECTORY");
    };
    wasm_bindgen_cli_support::Bindgen::new()
        .input_path(module)
        .nodejs(true)?
        .generate(directory)
}
