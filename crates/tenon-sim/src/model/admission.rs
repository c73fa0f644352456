//! What the API server's LimitRanger and RuntimeClass plugins add to a new pod.

use serde_json::Value;

use crate::kube::{Kind, Objects};

pub(super) fn admit(objects: &Objects, mut pod: Value) -> Value {
    let spec = &mut pod["spec"];
    for range in objects.all(Kind::LimitRange) {
        for container in spec["containers"].as_array_mut().into_iter().flatten() {
            let mut requests = range.spec()["limits"][0]["defaultRequest"].clone();
            if let own @ Value::Object(_) = &container["resources"]["requests"] {
                json_patch::merge(&mut requests, own);
            }
            container["resources"]["requests"] = requests;
        }
    }
    if let Some(class) =
        spec["runtimeClassName"].as_str().and_then(|name| objects.get(Kind::RuntimeClass, name))
    {
        spec["overhead"] = class.json["overhead"]["podFixed"].clone();
        json_patch::merge(&mut spec["nodeSelector"], &class.json["scheduling"]["nodeSelector"]);
    }
    pod
}
