//! A validating admission webhook for pod updates, on loopback.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, Mutex},
};

use k8s_openapi::ByteString;
use rustls::{ServerConfig, crypto::CryptoProvider, pki_types::PrivateKeyDer};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Deny,
    Hang,
}

type Callers = Arc<Mutex<BTreeSet<String>>>;

pub struct Webhook {
    url: String,
    certificate: String,
    callers: Callers,
    _server: JoinSet<()>,
}

impl Webhook {
    pub async fn start(answer: Answer) -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(CryptoProvider::get_default().unwrap().clone());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = TlsAcceptor::from(Arc::new(
            config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap(),
        ));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        let (callers, mut server) = (Callers::default(), JoinSet::new());
        let record = callers.clone();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(review(tls.clone(), stream, answer, record.clone()));
            }
        });
        Self { url, certificate: identity.cert.pem(), callers, _server: server }
    }

    pub fn configuration(&self) -> Value {
        json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "pods"},
            "webhooks": [{
                "name": "pods.example.com",
                "clientConfig": {"url": self.url, "caBundle": ByteString(self.certificate.clone().into())},
                "rules": [{"operations": ["UPDATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
                "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Fail", "timeoutSeconds": 30,
            }],
        })
    }

    /// The users whose requests it was asked about.
    pub fn callers(&self) -> BTreeSet<String> {
        self.callers.lock().unwrap().clone()
    }
}

async fn review(tls: TlsAcceptor, stream: TcpStream, answer: Answer, callers: Callers) -> io::Result<()> {
    let mut stream = BufReader::new(tls.accept(stream).await?);
    let (mut line, mut length) = (String::new(), 0);
    while stream.read_line(&mut line).await? > "\r\n".len() {
        let header = std::mem::take(&mut line).to_lowercase();
        length = header.strip_prefix("content-length:").map_or(length, |value| value.trim().parse().unwrap());
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    let mut review: Value = serde_json::from_slice(&body)?;
    let request = review["request"].take();
    callers.lock().unwrap().extend(request["userInfo"]["username"].as_str().map(str::to_owned));
    if answer == Answer::Hang {
        std::future::pending::<()>().await;
    }
    review["response"] =
        json!({"uid": request["uid"], "allowed": false, "status": {"message": "pods are frozen"}});
    let body = review.to_string();
    let head = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length:";
    stream.write_all(format!("{head} {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    stream.shutdown().await
}
