//! Puts the controllers' warnings and errors in the trace.

use std::io;

use tracing::{Level, Subscriber};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt};

use crate::{azure::INJECTED_PANIC, world::Shared};

struct Sink(Shared);

impl io::Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes);
        self.0.with(|world| {
            world.trace.note(format!("log {}", line.trim()));
            if (line.contains("panicked") && !line.contains(INJECTED_PANIC))
                || line.contains("the checker rejected")
            {
                world.auditor.breach(4, format!("the controller met a bug: {}", line.trim()), &[]);
            }
        });
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn subscriber(world: &Shared) -> impl Subscriber + use<> {
    let world = world.clone();
    // Events reach the trace through the API server.
    let wanted =
        Targets::new().with_default(Level::WARN).with_target("tenon_controller::events", Level::ERROR);
    let format = tracing_subscriber::fmt().without_time().with_target(false).with_max_level(Level::WARN);
    format.with_writer(move || Sink(world.clone())).finish().with(wanted)
}
