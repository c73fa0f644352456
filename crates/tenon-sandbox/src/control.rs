//! The loopback endpoint through which a [`Handle`](crate::Handle) drives a sandbox.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::Fault;
use crate::sandbox::Parts;
use crate::support::{spawn_until, uuid};

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Inject(Fault),
    Resources,
    Requests(usize),
    ClusterWrites(usize),
    Vm(String),
    Controller,
    RunInGuest { vm: String, script: String },
}

/// Serves calls, and returns their URL. Its random path keeps the machine's other users out.
pub(crate) async fn serve(parts: &Arc<Parts>, stop: &CancellationToken) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let path = format!("/{}", uuid());
    let url = format!("http://{}{path}", listener.local_addr()?);
    let app = Router::new().route(&path, post(receive)).with_state(Arc::downgrade(parts));
    spawn_until(stop, axum::serve(listener, app).into_future());
    Ok(url)
}

async fn receive(
    State(parts): State<Weak<Parts>>,
    Json(call): Json<Call>,
) -> Result<Json<Value>, (StatusCode, String)> {
    // A task of its own finishes the call even if the caller hangs up.
    let answer = tokio::spawn(answer(parts, call)).await.unwrap_or_else(|error| Err(error.into()));
    answer.map(Json).map_err(|error| (StatusCode::BAD_REQUEST, format!("{error:#}")))
}

async fn answer(parts: Weak<Parts>, call: Call) -> Result<Value> {
    let parts = parts.upgrade().context("the sandbox has stopped")?;
    Ok(match call {
        Call::Inject(fault) => to_value(parts.inject(fault).await?),
        Call::Resources => to_value(parts.azure.resources()),
        Call::Requests(first) => to_value(parts.azure.requests_from(first)),
        Call::ClusterWrites(first) => to_value(parts.proxy()?.writes(first)),
        Call::Vm(name) => to_value(parts.azure.vm(&name)),
        Call::Controller => to_value(parts.supervisor.status()),
        Call::RunInGuest { vm, script } => to_value(parts.guests()?.run(&vm, &script).await?),
    }?)
}
