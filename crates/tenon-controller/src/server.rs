//! `/metrics`, `/healthz` and `/readyz`.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{Router, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

use crate::Settings;

pub struct Server {
    metrics: TcpListener,
    health: TcpListener,
}

impl Server {
    pub async fn bind(settings: &Settings) -> io::Result<Self> {
        let listen = async |flag: &str, port: u16| {
            let address = SocketAddr::new(settings.bind_address, port);
            let bound = TcpListener::bind(address).await;
            bound.map_err(|error| {
                io::Error::new(error.kind(), format!("cannot listen on {address} ({flag}): {error}"))
            })
        };
        let metrics = listen("--metrics-port", settings.metrics_port).await?;
        Ok(Self { metrics, health: listen("--health-probe-port", settings.health_probe_port).await? })
    }

    pub fn health_port(&self) -> io::Result<u16> {
        Ok(self.health.local_addr()?.port())
    }

    /// A standby is ready too, once its index is filled.
    pub async fn serve(self, registry: Registry, is_synced: Arc<AtomicBool>) -> io::Result<()> {
        let registry = Arc::new(registry);
        let scrape = async move || {
            let mut text = String::new();
            encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
            Ok::<_, StatusCode>((
                [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
                text,
            ))
        };
        let readiness = async move || match is_synced.load(Ordering::Relaxed) {
            true => (StatusCode::OK, "ok"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "still reading the cluster"),
        };
        let metrics = Router::new().route("/metrics", get(scrape));
        let health = Router::new().route("/healthz", get(async || "ok")).route("/readyz", get(readiness));
        tokio::try_join!(
            axum::serve(self.metrics, metrics).into_future(),
            axum::serve(self.health, health).into_future()
        )?;
        Ok(())
    }
}
