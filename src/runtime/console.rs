//! Where a developer looks for a line of text: stderr or, in a browser, the console.

/// It uses the macro, so that a test harness captures it. That panics if stderr is closed.
#[cfg(not(all(target_family = "wasm", target_os = "unknown")))]
pub(crate) fn print(line: &str) {
    eprintln!("{line}");
}

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[wasm_bindgen::prelude::wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_namespace = console, js_name = warn)]
    pub(crate) fn print(line: &str);
}
