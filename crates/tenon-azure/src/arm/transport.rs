//! How a request reaches Azure: over the network, or in a simulation by a call.

use std::{fmt::Debug, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};

use super::with_sources;
use crate::options::{Options, SetupError};

#[async_trait]
pub trait Transport: Debug + Send + Sync {
    /// An error says why no answer came. The caller sets the deadline.
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, String>;
}

#[derive(Debug)]
struct Network(reqwest::Client);

#[async_trait]
impl Transport for Network {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, String> {
        let cause = |error: reqwest::Error| with_sources(&error.without_url());
        let mut reply = self.0.execute(request.try_into().map_err(cause)?).await.map_err(cause)?;
        let mut response = Response::new(Bytes::new());
        *response.status_mut() = reply.status();
        *response.headers_mut() = std::mem::take(reply.headers_mut());
        *response.body_mut() = reply.bytes().await.map_err(cause)?;
        Ok(response)
    }
}

/// Sends a request within `--azure-request-timeout`.
pub(crate) async fn exchange(
    transport: &dyn Transport,
    request: http::Result<Request<Bytes>>,
    timeout: std::time::Duration,
) -> Result<Response<Bytes>, String> {
    let sent =
        tokio::time::timeout(timeout, transport.send(request.map_err(|error| error.to_string())?)).await;
    sent.unwrap_or_else(|_| Err("the request timed out".to_owned()))
}

pub(crate) fn network(options: &Options) -> Result<Arc<dyn Transport>, SetupError> {
    network_to(&options.resource_manager(), options.ca_bundle.as_ref())
}

/// No proxy is used if `host` is on this machine.
pub(crate) fn network_to(
    host: &url::Url,
    ca_bundle: Option<&std::path::PathBuf>,
) -> Result<Arc<dyn Transport>, SetupError> {
    // Fails only if a provider is installed already.
    #[expect(deprecated, reason = "kube uses ring too")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("tenon/", env!("CARGO_PKG_VERSION")))
        .pool_max_idle_per_host(8)
        .redirect(reqwest::redirect::Policy::none());
    if is_loopback(host) {
        builder = builder.no_proxy();
    }
    if let Some(path) = ca_bundle {
        let pem = std::fs::read(path).map_err(|error| SetupError::File(path.clone(), error))?;
        let roots = reqwest::Certificate::from_pem_bundle(&pem).ok().filter(|roots| !roots.is_empty());
        builder = builder.tls_certs_only(
            roots.ok_or(SetupError::Invalid("ca-bundle", "holds no PEM certificate".into()))?,
        );
    }
    let client = builder.build().map_err(|error| SetupError::Http(with_sources(&error)))?;
    Ok(Arc::new(Network(client)))
}

pub(super) fn is_loopback(url: &url::Url) -> bool {
    matches!(url.host_str(), Some("127.0.0.1" | "[::1]" | "localhost"))
}
