//! Compiles and runs the manual's examples.

macro_rules! pages {
    ($($name:ident: $path:literal),+ $(,)?) => {
        $(
            #[doc = include_str!($path)]
            mod $name {}
        )+

        /// No page is left out.
        ///
        /// ```
        #[doc = concat!("let listed = [", $(stringify!($path), ",",)+ "];")]
        /// for entry in std::fs::read_dir("docs")? {
        ///     let path = format!("../docs/{}", entry?.file_name().display());
        ///     assert!(!path.ends_with(".md") || listed.contains(&&*path), "add {path}");
        /// }
        /// # anyhow::Ok(())
        /// ```
        mod all_pages {}
    };
}

pages! {
    readme: "../README.md",
    architecture: "../docs/architecture.md",
    async_calls: "../docs/async.md",
    configuration: "../docs/configuration.md",
    disk: "../docs/disk.md",
    disk_format: "../docs/disk-format.md",
    dispatchers: "../docs/dispatchers.md",
    guarantees: "../docs/guarantees.md",
    guide: "../docs/guide.md",
    kafka: "../docs/kafka.md",
    main_loops: "../docs/main-loops.md",
    migrating: "../docs/migrating.md",
    observability: "../docs/observability.md",
    performance: "../docs/performance.md",
    services: "../docs/services.md",
    testing: "../docs/testing.md",
    topics: "../docs/topics.md",
    verification: "../docs/verification.md",
}
