//! The `v3` hash of a pool's template. It must equal Karpenter's bit for bit, and never change.

use std::time::Duration;

use crate::{Labels, NodePool, Taint};

pub const HASH_VERSION: &str = "v3";

impl NodePool {
    /// The value of the `karpenter.sh/nodepool-hash` annotation.
    pub fn template_hash(&self) -> String {
        let (metadata, spec) = (&self.spec.template.metadata, &self.spec.template.spec);
        let class = &spec.node_class_ref;
        let metadata = record(
            "ObjectMeta",
            &[
                ("Labels", metadata.labels.as_ref().map(map)),
                ("Annotations", metadata.annotations.as_ref().map(map)),
            ],
        );
        let class = record(
            "NodeClassReference",
            &[("Kind", string(&class.kind)), ("Name", string(&class.name)), ("Group", string(&class.group))],
        );
        let grace = spec.termination_grace_period.as_ref().map(|span| span.duration());
        let spec = record(
            "NodeClaimTemplateSpec",
            &[
                ("Taints", spec.taints.as_deref().map(taints)),
                ("StartupTaints", spec.startup_taints.as_deref().map(taints)),
                ("NodeClassRef", class),
                ("TerminationGracePeriod", duration("Duration", grace)),
                ("ExpireAfter", duration("NillableDuration", spec.expire_after.duration())),
            ],
        );
        record("NodeClaimTemplate", &[("ObjectMeta", metadata), ("Spec", spec)])
            .unwrap_or_default()
            .to_string()
    }
}

fn fnv1(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes
        .into_iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| hash.wrapping_mul(0x100_0000_01b3) ^ u64::from(byte))
}

fn number(value: u64) -> u64 {
    fnv1(value.to_le_bytes())
}

fn pair(first: u64, second: u64) -> u64 {
    fnv1(first.to_le_bytes().into_iter().chain(second.to_le_bytes()))
}

fn string(text: &str) -> Option<u64> {
    (!text.is_empty()).then(|| fnv1(text.bytes()))
}

fn map(entries: &Labels) -> u64 {
    number(entries.iter().fold(0, |hash, (key, value)| hash ^ pair(fnv1(key.bytes()), fnv1(value.bytes()))))
}

fn taints(taints: &[Taint]) -> u64 {
    let hashes = taints.iter().filter_map(|taint| {
        let effect = string(taint.effect.as_str());
        record("Taint", &[("Key", string(&taint.key)), ("Value", string(&taint.value)), ("Effect", effect)])
    });
    hashes.fold(0, |all, hash| all ^ hash)
}

fn duration(record_name: &str, duration: Option<Duration>) -> Option<u64> {
    let nanos = duration.and_then(|duration| u64::try_from(duration.as_nanos()).ok());
    record(record_name, &[("Duration", nanos.map(number))])
}

/// `None` for a record with no field set, which its parent then skips.
fn record(name: &str, fields: &[(&str, Option<u64>)]) -> Option<u64> {
    let mut set =
        fields.iter().filter_map(|(field, value)| Some(pair(fnv1(field.bytes()), (*value)?))).peekable();
    set.peek()?;
    Some(set.fold(fnv1(name.bytes()), |hash, field| number(hash ^ field)))
}

#[cfg(test)]
mod tests {
    use crate::{Effect, NodeClassRef, NodeSpec, Requirement};

    use super::*;

    fn pool(class: &str) -> NodePool {
        let class = NodeClassRef::new("karpenter.k8s.aws", "EC2NodeClass", class);
        NodePool::with_defaults("any", NodeSpec::new(class, Vec::new()))
    }

    #[test]
    fn hashes_equal_karpenters() {
        assert_eq!(pool("default").template_hash(), "6821555240594823858");

        let mut monitoring = pool("monitoring");
        let template = &mut monitoring.spec.template;
        template.metadata.labels = Some([("work_type".into(), "monitoring".into())].into());
        template.spec.taints = Some(vec![Taint::new("dedicated", "monitoring", Effect::NoSchedule)]);
        assert_eq!(monitoring.template_hash(), "3585001658261092566");
    }

    #[test]
    fn requirements_and_weight_are_not_hashed_but_an_empty_list_is() {
        let mut changed = pool("default");
        changed.spec.weight = Some(5);
        changed.spec.template.spec.requirements.push(Requirement::equals("a", "b"));
        assert_eq!(changed.template_hash(), pool("default").template_hash());
        changed.spec.template.spec.taints = Some(Vec::new());
        assert_ne!(changed.template_hash(), pool("default").template_hash());
    }
}
