//! `tenon agent`, on a node that has had a notice.

use std::{sync::Arc, time::Duration};

use serde_json::json;
use tenon_sandbox::Emulator;

use super::set_condition;
use crate::{kube::Kind, world::Shared};

const CONDITION: &str = "tenon.dev/ScheduledEvent";

/// Copies the VM's first scheduled event to its Node, until there is none.
pub(crate) async fn report_events(world: Shared, emulator: Arc<Emulator>, node: String) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let event = emulator.scheduled_events(&node)["Events"][0].clone();
        let [kind, time] = ["EventType", "NotBefore"].map(|field| event[field].as_str().unwrap_or_default());
        world.with(|world| {
            world.store.edit(Kind::Node, &node, |json| {
                set_condition(json, CONDITION, if event.is_null() { "False" } else { "True" }, "Agent");
                let conditions = json["status"]["conditions"].as_array_mut().into_iter().flatten();
                for condition in conditions.filter(|it| it["type"] == CONDITION) {
                    condition["message"] = json!(format!("{kind} Scheduled: {time}."));
                }
            })
        });
        if event.is_null() {
            return;
        }
    }
}
