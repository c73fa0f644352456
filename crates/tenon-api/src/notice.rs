//! The cloud's notice that it is about to stop a node's VM, as a condition of the Node carries it.

use std::{fmt, str::FromStr};

use jiff::{Timestamp, fmt::rfc2822};

use crate::{NodeClaim, names::annotation};

/// The most pressing first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoticeKind {
    /// A spot VM is taken back.
    Preempt,
    Terminate,
    /// The VM moves to another host, and loses its ephemeral disks.
    Redeploy,
    Reboot,
    /// The VM stands still for a few seconds.
    Freeze,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Notice {
    pub kind: NoticeKind,
    /// `None` once the event has started, or if the time cannot be read.
    pub at: Option<Timestamp>,
}

impl FromStr for NoticeKind {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let all = [Self::Preempt, Self::Terminate, Self::Redeploy, Self::Reboot, Self::Freeze];
        all.into_iter().find(|kind| kind.to_string() == text).ok_or(())
    }
}

impl fmt::Display for NoticeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Notice {
    /// The type of the condition that `tenon agent` sets.
    pub const CONDITION: &str = "tenon.dev/ScheduledEvent";
    /// AKS's node problem detector sets this one, with a message of the same form.
    const AKS_CONDITION: &str = "PreemptionScheduled";

    /// `time` is in RFC 1123.
    pub fn new(kind: NoticeKind, time: &str) -> Self {
        Self {
            kind,
            at: rfc2822::DateTimeParser::new().relaxed_weekday(true).parse_timestamp(time.trim()).ok(),
        }
    }

    /// For a condition that is True.
    pub fn of_condition(condition: &str, message: &str) -> Option<Self> {
        let kind = match condition {
            Self::CONDITION => message.split(' ').next()?.parse().ok()?,
            Self::AKS_CONDITION => NoticeKind::Preempt,
            _ => return None,
        };
        let time = message.split_once(": ").and_then(|(_, rest)| rest.split('.').next());
        Some(Self::new(kind, time.unwrap_or_default()))
    }
}

/// The condition's message.
impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.at.and_then(|at| rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&at).ok()) {
            Some(time) => write!(f, "{} Scheduled: {time}.", self.kind),
            None => write!(f, "{} Started.", self.kind),
        }
    }
}

impl NodeClaim {
    /// Whether Tenon is acting on a notice for its node.
    pub fn is_interrupted(&self) -> bool {
        self.annotation(annotation::INTERRUPTED).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::{NoticeKind::*, *};

    #[test]
    fn a_condition_gives_its_kind_and_its_time_if_that_can_be_read() {
        let at = "2026-08-01T05:41:02Z".parse().ok();
        for (condition, message, expected) in [
            (
                "PreemptionScheduled",
                "Preempt Scheduled: Sat, 01 Aug 2026 05:41:02 GMT. See x. EventId: 1",
                Some((Preempt, at)),
            ),
            ("PreemptionScheduled", "Preempt Scheduled: Sat, 1 Aug 2026 05:41:02 GMT", Some((Preempt, at))),
            ("PreemptionScheduled", "", Some((Preempt, None))),
            (Notice::CONDITION, &Notice { kind: Reboot, at }.to_string(), Some((Reboot, at))),
            (Notice::CONDITION, &Notice { kind: Freeze, at: None }.to_string(), Some((Freeze, None))),
            (Notice::CONDITION, "Melt Scheduled: Sat, 01 Aug 2026 05:41:02 GMT.", None),
            ("VMEventScheduled", "Freeze Scheduled: Sat, 01 Aug 2026 05:41:02 GMT.", None),
        ] {
            assert_eq!(
                Notice::of_condition(condition, message).map(|it| (it.kind, it.at)),
                expected,
                "{message}"
            );
        }
    }
}
