//! VM extensions. The custom script runs in the guest; any other just succeeds.

use serde_json::{Value, json};

use super::LOCATION;
use super::cloud::Cloud;
use super::operations::preempted;
use super::protocol::{
    ArmError, Outcome, Reply, Request, bad, check_name, conflict, id, invalid, not_found, text,
};
use super::script_output::failure_message;
use super::vm_spec::decode;
use super::vms::{Provisioning, VIRTUAL_MACHINES, Vm};
use crate::script::ScriptFailure;

const CUSTOM_SCRIPT: &str = "Microsoft.Azure.Extensions.CustomScript";

pub(super) struct Extension {
    name: String,
    /// The publisher and the type.
    handler: String,
    /// Without the protected settings.
    properties: Value,
    pub script: Option<String>,
    provisioning: Provisioning,
}

impl Extension {
    fn document(&self, vm: &str) -> Value {
        let mut properties = self.properties.clone();
        properties["provisioningState"] = self.provisioning.name().into();
        json!({
            "id": id(VIRTUAL_MACHINES, &format!("{vm}/extensions/{}", self.name)),
            "name": self.name,
            "type": format!("{VIRTUAL_MACHINES}/extensions"),
            "location": LOCATION,
            "properties": properties,
        })
    }

    pub fn instance_view(&self) -> Value {
        let mut status = self.provisioning.status();
        match self.provisioning {
            // The suffix is not the script's exit code.
            Provisioning::Failed(_) => status["code"] = "ProvisioningState/failed/0".into(),
            Provisioning::Succeeded => {}
            _ => status["code"] = "ProvisioningState/transitioning".into(),
        }
        json!({"name": self.name, "type": self.handler, "statuses": [status]})
    }
}

impl Vm {
    pub fn extension_documents(&self) -> Vec<Value> {
        self.extensions.values().map(|extension| extension.document(&self.name)).collect()
    }
}

impl Cloud {
    pub fn get_extension(&mut self, request: &Request, vm: &str, key: &str) -> Outcome {
        let vm = self.vm(vm)?;
        let extension = vm.extensions.get(key);
        let extension =
            extension.ok_or_else(|| not_found(VIRTUAL_MACHINES, &format!("{}/extensions/{key}", vm.name)))?;
        let mut document = extension.document(&vm.name);
        if request.parameter("$expand") == Some("instanceView") {
            document["properties"]["instanceView"] = extension.instance_view();
        }
        Ok(Reply::ok(document))
    }

    pub fn put_extension(&mut self, request: &Request, vm_key: &str, name: &str) -> Outcome {
        let extension = parse(request, name)?;
        let (cloud, key) = (self.this.clone(), name.to_lowercase());
        let vm = self.vm(vm_key)?;
        vm.check_not_deleting()?;
        let creating = matches!(vm.provisioning, Provisioning::Creating);
        if vm.power != Some("running") && !creating {
            return Err(conflict(
                "OperationNotAllowed",
                "Cannot modify extensions in the VM when the VM is not running.",
            ));
        }
        if vm.extensions.iter().any(|(other, it)| *other != key && it.handler == extension.handler) {
            let message =
                format!("Multiple VMExtensions per handler are not supported: {}.", extension.handler);
            return Err(bad("BadRequest", message));
        }
        if !creating {
            vm.provisioning = Provisioning::Updating;
        }
        let status = if vm.extensions.contains_key(&key) { 200 } else { 201 };
        let reply = Reply::new(status, Some(extension.document(&vm.name)));
        let run = vm.guest.clone().run_extension(cloud, vm_key.to_owned(), extension.script.clone());
        vm.extensions.insert(key.clone(), extension);
        let (vm_key, uid) = (vm_key.to_owned(), vm.uid.clone());
        Ok(self.operate_when(reply, run, move |cloud, outcome| {
            let outcome = outcome.ok_or_else(preempted)?;
            finish(cloud.same_vm(&vm_key, &uid)?, &key, outcome)
        }))
    }
}

fn parse(request: &Request, name: &str) -> Outcome<Extension> {
    check_name(name, 80)?;
    request.check_location()?;
    let mut properties = request.body["properties"].clone();
    let required = |field: &str| properties[field].as_str().ok_or_else(|| invalid(field, "it is required"));
    let handler = format!("{}.{}", required("publisher")?, required("type")?);
    required("typeHandlerVersion")?;
    let setting = |name: &str| {
        ["protectedSettings", "settings"]
            .iter()
            .find_map(|part| text(&properties, &format!("/{part}/{name}")))
    };
    let script = match (handler == CUSTOM_SCRIPT, setting("script"), setting("commandToExecute")) {
        (false, ..) => None,
        (true, Some(encoded), None) => Some(decode("script", encoded, 256 * 1024)?),
        (true, None, Some(command)) => Some(command.to_owned()),
        (true, ..) => return Err(invalid("protectedSettings", "give either script or commandToExecute")),
    };
    if let Some(fields) = properties.as_object_mut() {
        fields.remove("protectedSettings");
    }
    Ok(Extension { name: name.to_owned(), handler, properties, script, provisioning: Provisioning::Creating })
}

fn finish(vm: &mut Vm, key: &str, outcome: Result<(), ScriptFailure>) -> Outcome<()> {
    let extension = vm.extensions.get_mut(key).ok_or_else(preempted)?;
    let outcome = outcome.map_err(|failure| {
        let message = failure_message(extension.script.as_deref().unwrap_or_default(), &failure);
        ArmError::new(409, "VMExtensionProvisioningError", message)
    });
    extension.provisioning = Provisioning::after(&outcome);
    let outcome = outcome.map_err(|error| {
        let (name, cause) = (&extension.name, &error.message);
        let message = format!(
            "VM has reported a failure when processing extension '{name}'. Error message: '{cause}'."
        );
        ArmError { message, ..error }
    });
    if outcome.is_err() || !matches!(vm.provisioning, Provisioning::Failed(_)) || extension.script.is_some() {
        vm.provisioning = Provisioning::after(&outcome);
    }
    outcome
}
