//! Each VM's Scheduled Events. All VMs share one address here, so a VM's metadata service is under `/vms/NAME`.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::{Timestamp, fmt::rfc2822::DateTimePrinter};
use serde_json::{Value, json};

use super::cloud::Cloud;
use crate::{EventKind, Fault};

pub(super) struct ScheduledEvent {
    vm: String,
    kind: EventKind,
    at: Timestamp,
}

/// The VM in the path of a request for Scheduled Events.
pub(super) fn vm_of(path: &str) -> Option<&str> {
    path.strip_prefix("/vms/")?.strip_suffix("/metadata/scheduledevents")
}

impl Cloud {
    pub fn schedule_event(&mut self, name: &str, kind: EventKind, notice: Duration) -> Result<()> {
        let vm = self.vm(&name.to_lowercase())?;
        ensure!(kind != EventKind::Preempt || vm.spec.eviction.is_some(), "{name} is not a spot VM");
        let (vm, at) = (vm.name.clone(), tenon_runtime::now().checked_add(notice)?);
        self.events.push(ScheduledEvent { vm: vm.clone(), kind, at });
        self.when(tokio::time::sleep(notice), move |cloud, ()| {
            let is_still_due =
                cloud.events.extract_if(.., |it| it.vm == vm && it.kind == kind && it.at == at).count() > 0;
            let effect = match kind {
                _ if !is_still_due => return,
                EventKind::Preempt => Fault::EvictSpot { vm, policy: None },
                EventKind::Terminate => Fault::DeleteVm { vm },
                EventKind::Redeploy => Fault::ReprovisionVm { vm },
                EventKind::Reboot | EventKind::Freeze => return,
            };
            // The VM may be gone by now, or have a managed disk, which a move leaves as it is.
            let _ = cloud.inject(effect);
        });
        Ok(())
    }

    pub fn cancel_events(&mut self, vm: &str) {
        self.events.retain(|event| !event.vm.eq_ignore_ascii_case(vm));
    }

    pub fn scheduled_events(&self, vm: &str) -> Value {
        let events = self.events.iter().filter(|event| event.vm.eq_ignore_ascii_case(vm)).map(|event| {
            json!({
                "EventId": format!("{:032x}", event.at.as_nanosecond()),
                "EventType": event.kind,
                "ResourceType": "VirtualMachine",
                "Resources": [event.vm],
                "EventStatus": "Scheduled",
                "NotBefore": DateTimePrinter::new().timestamp_to_rfc9110_string(&event.at).unwrap_or_default(),
                "EventSource": "Platform",
                "DurationInSeconds": -1,
            })
        });
        json!({"DocumentIncarnation": self.events.len(), "Events": events.collect::<Vec<_>>()})
    }
}
