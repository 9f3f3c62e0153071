//! A dispatcher of one's own: handlers run on a rayon pool, with every guarantee of the bus.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use typebus::EventBus;
use typebus::dispatch::{Dispatcher, Worker};

struct OnRayon(Arc<rayon::ThreadPool>);

impl Dispatcher for OnRayon {
    fn start(&self, worker: Worker) -> io::Result<()> {
        let pool = self.0.clone();
        worker.on_ready(move |turn| pool.spawn_fifo(|| turn.run()));
        Ok(())
    }

    // The bus must not block one of the pool's own threads while it waits for a handler.
    fn needs_current_thread(&self) -> bool {
        self.0.current_thread_index().is_some()
    }
}

fn main() -> anyhow::Result<()> {
    let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(2).build()?);
    let bus = EventBus::builder().dispatcher(OnRayon(pool)).build()?;
    let _printer = bus.subscribe::<String>(|word| {
        println!(
            "{word}, on rayon: {}",
            rayon::current_thread_index().is_some()
        )
    });
    for word in ["one", "two", "three"] {
        bus.publish(word.to_owned())?;
    }
    Ok(bus.shutdown(Duration::from_secs(10))?)
}
