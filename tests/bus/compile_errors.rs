//! A newcomer's mistakes get a message that says what to do. Each case has a twin that compiles.

use std::fs;
use std::path::Path;
use std::process::Command;

/// The mistake, its twin, and what the compiler must say.
const CASES: [(&str, &str, &str); 11] = [
    (
        "bus.publish(Plain).unwrap();",
        "bus.publish(Tick).unwrap();",
        "add `impl typebus::Event for YourType {}`",
    ),
    (
        "bus.publish(std::sync::Arc::new(Tick)).unwrap();",
        "bus.publish_boxed(Box::new(Tick)).unwrap();",
        "publish the value itself",
    ),
    (
        "bus.publish(&Tick).unwrap();",
        "bus.publish(Tick).unwrap();",
        "publish the value itself",
    ),
    (
        "bus.subscribe::<Tick>(|_| 5).detach();",
        "bus.subscribe::<Tick>(|_| panic!()).detach();",
        "returns `()` or `anyhow::Result<()>`",
    ),
    (
        "bus.subscribe::<Tick>(|_| async {}).detach();",
        "bus.subscribe::<Tick>(|_| { \"1\".parse::<u8>()?; Ok(()) }).detach();",
        "use `subscribe_async`",
    ),
    (
        "bus.subscribe::<Tick>(|_: Tick| {}).detach();",
        "bus.subscribe::<Tick>(|_: &Tick| {}).detach();",
        "fn(&'a Tick)",
    ),
    (
        "bus.subscribe::<Tick>(|_| {});",
        "bus.subscribe::<Tick>(|_| {}).detach();",
        "call `.detach()`",
    ),
    (
        "bus.publish(7u64).unwrap();",
        "struct Id(u64); impl typebus::Event for Id {} bus.publish(Id(7)).unwrap();",
        "newtype",
    ),
    (
        "let inbox = bus.inbox::<()>(); std::thread::spawn(move || inbox.pump(&mut (), 1));",
        "let weak = bus.downgrade(); std::thread::spawn(move || weak.inbox::<()>().pump(&mut (), 1));",
        "cannot be sent between threads",
    ),
    (
        "let local = bus.inbox::<()>().subscribe::<Tick>(|_, _| {}); std::thread::spawn(move || drop(local));",
        "let shared = bus.subscribe::<Tick>(|_| {}); std::thread::spawn(move || drop(shared));",
        "cannot be sent between threads",
    ),
    (
        "let rc = std::rc::Rc::new(0); bus.subscribe::<Tick>(move |_| drop(rc.clone())).detach();",
        "let rc = std::rc::Rc::new(0); bus.inbox::<()>().subscribe::<Tick>(move |_, _| drop(rc.clone())).detach();",
        "between threads safely",
    ),
];

#[test]
fn mistakes_are_explained() {
    let (source, project) = (
        Path::new(env!("CARGO_MANIFEST_DIR")),
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("newcomer"),
    );
    fs::create_dir_all(project.join("src")).unwrap();
    // Runs of the suite may overlap, and they share this project.
    let turn = fs::File::create(project.join("lock")).unwrap();
    turn.lock().unwrap();
    let manifest = format!(
        "[package]\nname = 'newcomer'\nedition = '2024'\n[workspace]\n[dependencies]\ntypebus = {{ path = {source:?}, default-features = false }}"
    );
    fs::write(project.join("Cargo.toml"), manifest).unwrap();
    fs::copy(source.join("Cargo.lock"), project.join("Cargo.lock")).unwrap();
    let check = |body: &str| {
        let prelude =
            "#![deny(unused_must_use)] struct Plain; struct Tick; impl typebus::Event for Tick {}";
        fs::write(
            project.join("src/main.rs"),
            format!("{prelude} fn main() {{ let bus = typebus::EventBus::new();\n{body}\n}}"),
        )
        .unwrap();
        let mut cargo = Command::new(env!("CARGO"));
        // Else rustup obeys a toolchain file that a dependency ships.
        cargo.envs(option_env!("RUSTUP_TOOLCHAIN").map(|name| ("RUSTUP_TOOLCHAIN", name)));
        let output = cargo
            .args(["check", "--offline", "--quiet", "--target-dir", "target"])
            .current_dir(&project)
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8_lossy(&output.stderr).into_owned(),
        )
    };
    let (compiles, said) = check(&CASES.map(|(_, twin, _)| twin).join("\n"));
    assert!(compiles, "{said}");
    for (mistake, _, advice) in CASES {
        let (compiles, said) = check(mistake);
        assert!(!compiles && said.contains(advice), "{mistake}\n{said}");
    }
}
