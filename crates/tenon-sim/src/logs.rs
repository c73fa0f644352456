//! Puts the controllers' warnings and errors in the trace.

use std::io;

use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::{filter::Targets, fmt::MakeWriter, layer::SubscriberExt};

use crate::{azure::INJECTED_PANIC, world::Shared};

#[derive(Clone)]
struct Sink {
    world: Shared,
    is_error: bool,
    /// Whether the line has the field `fault`, which an error has when the checker has rejected a plan.
    has_fault: bool,
}

impl MakeWriter<'_> for Sink {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        self.clone()
    }

    fn make_writer_for(&self, line: &Metadata<'_>) -> Self {
        let (is_error, has_fault) = (*line.level() == Level::ERROR, line.fields().field("fault").is_some());
        Self { world: self.world.clone(), is_error, has_fault }
    }
}

impl io::Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes);
        let line = line.trim();
        let is_panic = line.contains("panicked") && !line.contains(INJECTED_PANIC);
        self.world.with(|world| {
            world.trace.note(format!("log {line}"));
            world.trace.errors.extend((self.is_error && world.is_audited).then(|| line.to_owned()));
            if is_panic || (self.is_error && self.has_fault) {
                world.auditor.breach(4, format!("the controller met a bug: {line}"), &[]);
            }
        });
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn subscriber(world: &Shared) -> impl Subscriber + use<> {
    // Events reach the trace through the API server.
    let wanted =
        Targets::new().with_default(Level::WARN).with_target("tenon_controller::events", Level::ERROR);
    let format = tracing_subscriber::fmt().without_time().with_target(false).with_max_level(Level::WARN);
    format.with_writer(Sink { world: world.clone(), is_error: false, has_fault: false }).finish().with(wanted)
}
