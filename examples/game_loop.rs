//! A game whose loop pumps an inbox once a frame. Each of 5,000 monsters hears only the hits on its
//! own key, and is replaced by a new one when it dies. Handlers change the world through `&mut`.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use typebus::{Event, EventBus, Inbox, Key, LocalSubscription, WeakBus};

const MONSTERS: u32 = 5000;
const WAVES: u32 = 20;
const FRAME_BUDGET: Duration = Duration::from_millis(4);

struct Hit {
    monster: u64,
    damage: u32,
}
struct Died {
    lair: u32,
}

impl Event for Hit {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.monster.into())
    }
}
impl Event for Died {}

struct Monster {
    lair: u32,
    health: u32,
    /// It is dropped with the monster, whose handler is then never called again.
    _hits: LocalSubscription,
}

struct World {
    bus: WeakBus,
    inbox: Inbox<World>,
    monsters: HashMap<u64, Monster>,
    spawned: u64,
    hits: u64,
}

impl World {
    fn spawn(&mut self, lair: u32) -> Result<()> {
        let own_hits = self.bus.on::<Hit>().key(self.spawned);
        let monster = Monster {
            lair,
            health: 10,
            _hits: own_hits.subscribe_local(&self.inbox, Self::wound)?,
        };
        self.monsters.insert(self.spawned, monster);
        self.spawned += 1;
        Ok(())
    }

    fn wound(&mut self, hit: &Hit) -> Result<()> {
        let monster = self.monsters.get_mut(&hit.monster);
        let monster = monster.context("a dead monster was hit")?;
        self.hits += 1;
        monster.health = monster.health.saturating_sub(hit.damage);
        if monster.health == 0 {
            self.bus.publish(Died { lair: monster.lair })?;
            self.monsters.remove(&hit.monster);
        }
        Ok(())
    }

    /// Hits every monster once, harder in some lairs than in others.
    fn volley(&self) -> Result<()> {
        for (&monster, Monster { lair, .. }) in &self.monsters {
            let damage = 1 + lair % 5;
            self.bus.publish(Hit { monster, damage })?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let bus = EventBus::builder().capacity(8192).build()?;
    let inbox = bus.inbox::<World>();
    let _respawn = inbox.subscribe::<Died>(|world, died| world.spawn(died.lair));
    let mut world = World {
        bus: bus.downgrade(),
        inbox: inbox.clone(),
        monsters: HashMap::new(),
        spawned: 0,
        hits: 0,
    };
    (0..MONSTERS).try_for_each(|lair| world.spawn(lair))?;

    for wave in 1..=WAVES {
        world.volley()?;
        // What does not fit in a frame's budget waits for the next frame.
        let mut frames = 0;
        while inbox.pump_for(&mut world, FRAME_BUDGET) > 0 {
            frames += 1;
        }
        println!("wave {wave} took {frames} frames");
    }

    let (alive, respawns) = (world.monsters.len(), world.spawned - u64::from(MONSTERS));
    println!(
        "game over: {} hits, {respawns} respawns, {alive} alive",
        world.hits
    );
    let stats = bus.stats();
    anyhow::ensure!(stats.failed + stats.dead_events == 0, "{stats:?}");
    Ok(())
}
