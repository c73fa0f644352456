//! `/metrics`, `/healthz` and `/readyz`.

use std::{fmt, io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{Router, body::Body, routing::get};
use futures::{StreamExt, stream};
use http::{StatusCode, header::CONTENT_TYPE};

use tokio::{
    net::TcpListener,
    runtime::Handle,
    sync::{Semaphore, mpsc},
};

use crate::{scrape::Scraper, settings::Settings};

const CHUNK: usize = 32 * 1024;
const SCRAPES_AT_ONCE: usize = 2;
/// A reader that takes nothing for this long is given up on.
const STALL: Duration = Duration::from_secs(10);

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
    pub async fn serve(self, scraper: Scraper) -> io::Result<()> {
        let (permits, store) = (Arc::new(Semaphore::new(SCRAPES_AT_ONCE)), scraper.cluster.store.clone());
        let scraper = Arc::new(scraper);
        let reply = async move || {
            ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], scrape(scraper, permits).await)
        };
        let readiness = async move || match store.index().is_synced() {
            true => (StatusCode::OK, "ok"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "still reading the cluster"),
        };
        let metrics = Router::new().route("/metrics", get(reply));
        let health = Router::new().route("/healthz", get(async || "ok")).route("/readyz", get(readiness));
        tokio::try_join!(
            axum::serve(self.metrics, metrics).into_future(),
            axum::serve(self.health, health).into_future()
        )?;
        Ok(())
    }
}

/// A large cluster's metrics run to tens of megabytes, so they are sent as they are written.
async fn scrape(scraper: Arc<Scraper>, permits: Arc<Semaphore>) -> Body {
    let permit = permits.acquire_owned().await;
    let (sender, mut receiver) = mpsc::channel(2);
    let writer = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        let mut chunks = Chunks { text: String::new(), sender };
        scraper.write(&mut chunks).and_then(|()| chunks.send())
    });
    let text = stream::poll_fn(move |waker| receiver.poll_recv(waker)).map(Ok);
    // An error breaks the connection, so that half a reply is not taken for a whole one.
    let end = stream::once(async { writer.await.unwrap_or(Err(fmt::Error)).map(|()| String::new()) });
    Body::from_stream(text.chain(end))
}

struct Chunks {
    text: String,
    sender: mpsc::Sender<String>,
}

impl Chunks {
    fn send(&mut self) -> fmt::Result {
        let text = std::mem::replace(&mut self.text, String::with_capacity(CHUNK));
        Handle::current().block_on(self.sender.send_timeout(text, STALL)).map_err(|_| fmt::Error)
    }
}

impl fmt::Write for Chunks {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.text.len() + text.len() > CHUNK {
            self.send()?;
        }
        self.text.push_str(text);
        Ok(())
    }
}
