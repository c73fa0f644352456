//! The token service, on HTTPS because Azure's identity library accepts nothing else.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::routing::post;
use axum::serve::Listener;
use axum::{Form, Router};
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use super::cloud::Cloud;
use super::protocol::Reply;
use super::{CLIENT_ID, CLIENT_SECRET, FEDERATED_TOKEN, TENANT};
use crate::pki::Authority;
use crate::support::{crypto, spawn_until, uuid};

const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

/// Serves tokens, and returns the authority's URL and the CA certificate that vouches for it.
pub(super) async fn serve(cloud: Arc<Mutex<Cloud>>, stop: &CancellationToken) -> Result<(String, String)> {
    let ca = Authority::new("tenon-sandbox-azure")?;
    let server = ca.loopback_server()?;
    let config = ServerConfig::builder_with_provider(crypto().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_slice(server.certificate.as_bytes())?],
            PrivateKeyDer::from_pem_slice(server.key.as_bytes())?,
        )?;
    let tcp = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("https://{}", tcp.local_addr()?);
    let app = routes().with_state(cloud);
    spawn_until(stop, axum::serve(TlsListener { tcp, tls: Arc::new(config).into() }, app).into_future());
    Ok((url, ca.identity().certificate))
}

pub(super) fn routes() -> Router<Arc<Mutex<Cloud>>> {
    Router::new().route("/{tenant}/oauth2/v2.0/token", post(token))
}

async fn token(
    State(cloud): State<Arc<Mutex<Cloud>>>,
    Path(tenant): Path<String>,
    Form(form): Form<HashMap<String, String>>,
) -> Reply {
    let mut cloud = cloud.lock();
    let field = |name: &str| form.get(name).map_or("", String::as_str);
    let audience = field("scope").strip_suffix("/.default").unwrap_or_default().trim_end_matches('/');
    let assertion = field("client_assertion");
    let is_from_cluster = cloud.hooks.as_ref().is_some_and(|hooks| hooks.accepts_token(assertion));
    let federated =
        (assertion == FEDERATED_TOKEN || is_from_cluster) && field("client_assertion_type") == ASSERTION_TYPE;
    let (status, error, description) = if tenant != TENANT {
        (400, "invalid_request", "AADSTS90002: Tenant not found.")
    } else if field("grant_type") != "client_credentials" {
        (400, "unsupported_grant_type", "AADSTS70003: The grant type is not supported.")
    } else if field("client_id") != CLIENT_ID {
        (400, "unauthorized_client", "AADSTS700016: The application was not found in the directory.")
    } else if !federated && field("client_secret") != CLIENT_SECRET {
        (401, "invalid_client", "AADSTS7000215: Invalid client secret or assertion provided.")
    } else if audience != cloud.endpoint && !audience.starts_with("https://management.") {
        (400, "invalid_scope", "AADSTS70011: The scope must be Resource Manager's address and /.default.")
    } else {
        let token = uuid();
        cloud.tokens.insert(token.clone(), true);
        return Reply::ok(
            json!({"token_type": "Bearer", "access_token": token, "expires_in": 3599, "ext_expires_in": 3599}),
        );
    };
    Reply::new(status, Some(json!({"error": error, "error_description": description})))
}

struct TlsListener {
    tcp: TcpListener,
    tls: TlsAcceptor,
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            let (stream, peer) = Listener::accept(&mut self.tcp).await;
            if let Ok(Ok(stream)) =
                tokio::time::timeout(Duration::from_secs(10), self.tls.accept(stream)).await
            {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.tcp.local_addr()
    }
}
