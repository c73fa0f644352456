//! PodDisruptionBudgets: their status, and the Eviction API.

use std::sync::Arc;

use serde_json::json;

use super::workloads::{replicas, workload_of};
use crate::{
    kube::{Kind, Object},
    world::World,
};

/// Scenarios select pods by their label `app`.
pub(crate) fn covers(budget: &Object, pod: &Object) -> bool {
    budget.spec()["selector"]["matchLabels"]["app"].as_str() == pod.label("app")
}

pub(super) fn step(world: &mut World) {
    for budget in world.store.copies(Kind::PodDisruptionBudget) {
        let app = budget.spec()["selector"]["matchLabels"]["app"].as_str();
        let pods: Vec<_> = world.store.all(Kind::Pod).filter(|pod| pod.label("app") == app).collect();
        let healthy = pods.iter().filter(|pod| pod.is_ready && pod.deleted_at.is_none()).count() as i64;
        let workload = pods
            .iter()
            .filter_map(|pod| workload_of(pod))
            .find_map(|(kind, name)| world.store.get(kind, name));
        let expected = workload.map_or(0, |workload| replicas(workload)) as i64;
        let amount = |field: &str| {
            let value = &budget.spec()[field];
            let percent = || value.as_str()?.strip_suffix('%')?.parse::<u8>().ok();
            value.as_i64().or_else(|| Some((expected * i64::from(percent()?) + 99) / 100))
        };
        let desired = match amount("maxUnavailable") {
            Some(most) => expected.saturating_sub(most).max(0),
            None => amount("minAvailable").unwrap_or(0),
        };
        let allowed = if expected == 0 { 0 } else { (healthy - desired).max(0) };
        let status = json!({"currentHealthy": healthy, "desiredHealthy": desired, "expectedPods": expected, "disruptionsAllowed": allowed});
        if budget.json["status"] != status {
            world.store.merge(budget.kind, &budget.name, &json!({"status": status}));
        }
    }
}

pub(crate) fn evict(world: &mut World, pod: &Arc<Object>) -> Result<(), (u16, String)> {
    let is_exempt = !pod.pod().is_running() || pod.deleted_at.is_some();
    let budget =
        world.store.all(Kind::PodDisruptionBudget).find(|budget| !is_exempt && covers(budget, pod)).cloned();
    if let Some(budget) = budget {
        let [allowed, healthy, desired] = ["disruptionsAllowed", "currentHealthy", "desiredHealthy"]
            .map(|field| budget.json["status"][field].as_i64().unwrap_or(0));
        // The default `unhealthyPodEvictionPolicy`, IfHealthyBudget.
        let is_free = !pod.is_ready && healthy >= desired && desired > 0;
        if !is_free && allowed <= 0 {
            world.trace.reach("a PodDisruptionBudget refused an eviction");
            return Err((
                429,
                "Cannot evict pod as it would violate the pod's disruption budget.".to_owned(),
            ));
        }
        let left = allowed - i64::from(!is_free);
        world.store.merge(budget.kind, &budget.name, &json!({"status": {"disruptionsAllowed": left}}));
    }
    world.store.delete(Kind::Pod, &pod.name, None);
    Ok(())
}
