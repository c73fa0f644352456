//! Tells the pools when the emergency stop is pulled or released. The write gate is what enforces it.

use std::{sync::Arc, time::Duration};

use tenon_cloud::Pause;

use crate::{Context, events::Event, index::Change};

pub async fn run(context: Arc<Context>) {
    let changed = context.waker(|change| *change == Change::Other);
    let mut told = Pause::Off;
    loop {
        let pause = context.gate.pause();
        if pause != std::mem::replace(&mut told, pause) {
            tell(&context, pause);
        }
        changed.notified().await;
    }
}

fn tell(context: &Context, pause: Pause) {
    let message = pause.describe();
    tracing::warn!("{message}");
    for pool in context.index().pools().filter(|pool| context.manages(pool.class())) {
        let event = match pause {
            Pause::Off => Event::normal(pool, "Resumed", message),
            Pause::Disruption | Pause::All => Event::warning(pool, "Paused", message),
        };
        context.events.publish(event.every(Duration::ZERO));
    }
}
