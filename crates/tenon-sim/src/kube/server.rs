//! The API server's HTTP interface, for the requests that Tenon makes.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use axum::body::Body;
use http::{Method, Request, Response, header::CONTENT_TYPE};
use serde_json::{Value, json};
use tenon_runtime::now;
use tenon_sandbox::LoggedRequest;

use super::{Kind, Object, watch};
use crate::{
    model::budgets,
    replica::Process,
    scenario::Fault,
    world::{Shared, World},
};

/// A status code, and a body or a message.
type Answer = Result<(u16, String), (u16, String)>;

struct Call {
    method: Method,
    path: String,
    kind: Kind,
    name: String,
    subresource: String,
    query: BTreeMap<String, String>,
    is_json_patch: bool,
    body: Value,
}

/// A client for a controller's process or, with `None`, for a user, whom no fault hinders.
pub(crate) fn client(world: &Shared, process: Option<Process>) -> kube::Client {
    let world = world.clone();
    let service = tower::service_fn(move |request| {
        let (world, process) = (world.clone(), process.clone());
        async move { Ok::<_, Infallible>(serve(world, process, request).await) }
    });
    kube::Client::new(service, "tenon-system")
}

pub(super) fn status(code: u16, message: &str) -> Value {
    let reason = if code == 404 { "NotFound" } else { "" };
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": message})
}

fn respond(answer: Answer) -> Response<Body> {
    let (code, body) = answer.unwrap_or_else(|(code, message)| (code, status(code, &message).to_string()));
    Response::builder().status(code).body(body.into()).expect("the codes are valid")
}

async fn serve(
    world: Shared,
    process: Option<Process>,
    request: Request<kube::client::Body>,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    let Some((kind, name, subresource)) = Kind::route(head.uri.path()) else {
        let version = world.with(|world| world.kubernetes_version.clone());
        return respond(Ok((200, json!({"gitVersion": version}).to_string())));
    };
    let call = Call {
        method: head.method.clone(),
        path: head.uri.path().to_owned(),
        kind,
        name: name.to_owned(),
        subresource: subresource.to_owned(),
        query: url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect(),
        is_json_patch: head.headers.get(CONTENT_TYPE).is_some_and(|it| it == "application/json-patch+json"),
        body: serde_json::from_slice(&body.collect_bytes().await.unwrap_or_default()).unwrap_or_default(),
    };
    let Some(process) = process else { return respond(world.with(|world| world.answer(&call))) };
    process.travel(&world).await;
    if call.query.contains_key("watch") {
        return match world.with(|world| world.refusal(&call)) {
            Some(refusal) => respond(Err(refusal)),
            None => Response::new(watch::stream(world, process, kind, &call.query)),
        };
    }
    let answer = world.with(|world| world.answer_controller(&call, &process));
    // A slow webhook, or the API server's own timeout.
    if matches!(answer, Err((504, _))) {
        tokio::time::sleep(Duration::from_secs(30)).await;
    }
    process.travel(&world).await;
    respond(answer)
}

impl World {
    fn refusal(&self, call: &Call) -> Option<(u16, String)> {
        let is_listing = call.method == Method::GET && call.name.is_empty();
        self.faults().find_map(|fault| match fault {
            Fault::ApiServerDown => Some((503, "the API server is down".to_owned())),
            Fault::OldCrds if matches!(call.kind, Kind::ControllerStatus | Kind::Commitment) => {
                Some((404, "the server could not find the requested resource".to_owned()))
            }
            Fault::WatchFails(kind) if is_listing && *kind == call.kind => {
                Some((403, format!("{} is forbidden", kind.plural())))
            }
            Fault::Admission { kind, method, code } if *kind == call.kind && *method == call.method => {
                Some((*code, "an admission webhook denied the request".to_owned()))
            }
            _ => None,
        })
    }

    fn answer_controller(&mut self, call: &Call, process: &Process) -> Answer {
        if call.method == Method::GET || matches!(call.kind, Kind::Event | Kind::Lease) {
            return self.refusal(call).map_or_else(|| self.answer(call), Err);
        }
        let is_unlucky = self.faults().any(|it| matches!(it, Fault::ApiChaos)) && fastrand::f64() < 0.1;
        let failure = || Err((503, "the request failed, and may have been carried out".to_owned()));
        let answer = match self.refusal(call) {
            _ if !self.survives_write(process) => return failure(),
            Some(refusal) => Err(refusal),
            None if is_unlucky && fastrand::bool() => failure(),
            None => self.answer(call),
        };
        let (Ok((status, _)) | Err((status, _))) = answer;
        let (method, path) = (call.method.to_string(), call.path.clone());
        let write =
            LoggedRequest { time: now(), method, path, status, lost_status: None, code: None, size: None };
        self.saw_write(&write);
        if is_unlucky { failure() } else { answer }
    }

    fn answer(&mut self, call: &Call) -> Answer {
        let Call { kind, name, body, .. } = call;
        let found = |object: Option<Arc<Object>>| match object {
            Some(object) => Ok((200, object.text().to_owned())),
            None => Err((404, format!("{} {name:?} not found", kind.plural()))),
        };
        match (call.method.as_str(), name.as_str()) {
            ("GET", "") => return Ok((200, self.list(call))),
            ("POST", "") => return self.create(*kind, body),
            _ => {}
        }
        let Some(old) = self.store.get(*kind, name).cloned() else { return found(None) };
        let metadata = &old.json["metadata"];
        for (wanted, actual) in [
            (&body["metadata"]["resourceVersion"], &metadata["resourceVersion"]),
            (&body["metadata"]["uid"], &metadata["uid"]),
            (&body["preconditions"]["uid"], &metadata["uid"]),
            (&body["deleteOptions"]["preconditions"]["uid"], &metadata["uid"]),
            (&body[0]["value"], &metadata["uid"]),
        ] {
            if wanted.is_string() && wanted != actual {
                self.trace.reach("a write met a conflict");
                return Err((409, "the object has been modified".to_owned()));
            }
        }
        match call.method.as_str() {
            "GET" => found(Some(old)),
            "DELETE" => found(self.store.delete(*kind, name, body["gracePeriodSeconds"].as_u64())),
            "POST" => {
                budgets::evict(self, &old)?;
                Ok((201, json!({"kind": "Status", "status": "Success", "code": 201}).to_string()))
            }
            _ => {
                let mut new = updated(call, &old)?;
                if *kind == Kind::AzureNodeClass && self.faults().any(|it| matches!(it, Fault::OldCrds)) {
                    new.get_mut("status")
                        .and_then(Value::as_object_mut)
                        .map(|status| status.remove("imageVersions"));
                }
                found(self.store.edit(*kind, name, |json| *json = new))
            }
        }
    }

    fn create(&mut self, kind: Kind, body: &Value) -> Answer {
        if kind == Kind::Event {
            self.trace.event(body);
            // Only those about the whole cluster are ever read back.
            if body["involvedObject"]["kind"] != "Namespace" {
                return Ok((201, body.to_string()));
            }
        }
        let created = self.store.create(kind, body.clone());
        created.map(|it| (201, it.text().to_owned())).ok_or((409, "the object already exists".to_owned()))
    }

    /// One page, whatever the limit.
    fn list(&self, call: &Call) -> String {
        let node = call.query.get("fieldSelector").and_then(|it| it.strip_prefix("spec.nodeName="));
        let items = self.store.all(call.kind).filter(|it| node.is_none() || it.pod().node() == node);
        let items: Vec<_> = items.map(|object| object.text()).collect();
        format!(
            r#"{{"metadata":{{"resourceVersion":"{}"}},"items":[{}]}}"#,
            self.store.version,
            items.join(",")
        )
    }
}

/// The object after a PUT or a PATCH. Its status changes only through the subresource, and nothing else does.
fn updated(call: &Call, old: &Object) -> Result<Value, (u16, String)> {
    let mut new = old.json.clone();
    if call.method == Method::PUT {
        new = call.body.clone();
    } else if call.is_json_patch {
        let patch: json_patch::Patch =
            serde_json::from_value(call.body.clone()).map_err(|it| (400, it.to_string()))?;
        json_patch::patch(&mut new, &patch).map_err(|error| (422, error.to_string()))?;
    } else {
        json_patch::merge(&mut new, &call.body);
    }
    let (mut rest, status) =
        if call.subresource == "status" { (old.json.clone(), &new) } else { (new.clone(), &old.json) };
    if let Some(fields) = rest.as_object_mut() {
        fields.remove("status");
        fields.extend(status.get("status").map(|status| ("status".to_owned(), status.clone())));
    }
    let finalizers = rest["metadata"]["finalizers"].as_array().into_iter().flatten();
    if old.deleted_at.is_some()
        && finalizers.into_iter().any(|it| !old.list("/metadata/finalizers").contains(it))
    {
        return Err((422, "no new finalizers can be added if the object is being deleted".to_owned()));
    }
    Ok(rest)
}
