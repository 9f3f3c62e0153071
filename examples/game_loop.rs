//! A game whose loop pumps the bus once a frame. No handler runs anywhere else, and the world is
//! changed through `&mut`, by the loop that reads a receiver.

use std::time::Duration;

use typebus::dispatch::Manual;
use typebus::{Event, EventBus, Supertypes};

struct World {
    health: i32,
    gold: u32,
}

/// Something that changes the world.
trait Effect: Event {
    fn apply(&self, world: &mut World);
}

struct MonsterMet {
    strength: i32,
}
struct Wounded(i32);
struct Looted(u32);

impl Event for MonsterMet {}
impl Event for Wounded {
    fn supertypes(s: &mut Supertypes<Self>) {
        s.add::<dyn Effect>(|e| e);
    }
}
impl Event for Looted {
    fn supertypes(s: &mut Supertypes<Self>) {
        s.add::<dyn Effect>(|e| e);
    }
}
impl Effect for Wounded {
    fn apply(&self, world: &mut World) {
        world.health -= self.0;
    }
}
impl Effect for Looted {
    fn apply(&self, world: &mut World) {
        world.gold += self.0;
    }
}

fn main() -> anyhow::Result<()> {
    let frame_events = Manual::new();
    let bus = EventBus::builder()
        .dispatcher(frame_events.clone())
        .build()?;

    let (weak, mut streak) = (bus.downgrade(), 0);
    let _combat = bus.subscribe_mut::<MonsterMet>(move |monster| {
        streak += 1;
        weak.publish(Wounded(monster.strength))?;
        Ok(weak.publish(Looted(10 * streak))?)
    });
    let _achievement = bus.subscribe_once::<Looted>(|_| println!("achievement: first loot"));
    let effects = bus.receiver::<dyn Effect>();

    let mut world = World {
        health: 100,
        gold: 0,
    };
    for frame in 1.. {
        if frame % 2 == 0 {
            bus.publish(MonsterMet {
                strength: 4 * frame,
            })?;
        }
        // What does not fit in the budget waits for the next frame.
        frame_events.pump_for(Duration::from_millis(4));
        effects
            .try_iter()
            .for_each(|effect| effect.apply(&mut world));
        println!(
            "frame {frame}: health {}, gold {}",
            world.health, world.gold
        );
        if world.health <= 0 {
            break;
        }
    }
    println!("game over, with {} gold", world.gold);
    Ok(())
}
