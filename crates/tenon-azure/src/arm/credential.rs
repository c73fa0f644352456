//! Tokens for Azure Resource Manager, from the one credential that the operator chose.

use std::{path::Path, sync::Arc, time::Duration};

use azure_core_v1::{
    cloud::CustomConfiguration,
    credentials::{Secret, TokenCredential},
    error::ErrorKind,
    http::{AsyncRawResponse, ClientOptions, HttpClient, Request, RetryOptions, Transport, headers::Headers},
};
use azure_identity::{
    ClientAssertionCredentialOptions, ClientSecretCredential, ClientSecretCredentialOptions,
    ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId, WorkloadIdentityCredential,
    WorkloadIdentityCredentialOptions,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{ArmError, with_sources};
use crate::options::{CredentialKind, Options, SetupError, required};

pub(super) struct Credential {
    options: Options,
    http: Arc<dyn HttpClient>,
    scope: String,
    source: Mutex<Arc<dyn TokenCredential>>,
    renewed: Mutex<Option<Instant>>,
}

/// Keeps a credential that Azure will never accept from asking for a token with every request.
const LEAST_BETWEEN_RENEWALS: Duration = Duration::from_secs(5);

impl Credential {
    pub fn new(options: &Options, http: Arc<dyn HttpClient>) -> Result<Self, SetupError> {
        let source = Self::source(options, http.clone())?.into();
        let scope = format!("{}/.default", options.resource_manager().origin().ascii_serialization());
        Ok(Self { options: options.clone(), http, scope, source, renewed: Mutex::default() })
    }

    /// Drops the cached token, and reads the token or secret file again.
    pub fn renew(&self) {
        let mut renewed = self.renewed.lock();
        if renewed.is_none_or(|at| at.elapsed() >= LEAST_BETWEEN_RENEWALS) {
            *renewed = Some(Instant::now());
            if let Ok(source) = Self::source(&self.options, self.http.clone()) {
                *self.source.lock() = source;
            }
        }
    }

    fn source(options: &Options, http: Arc<dyn HttpClient>) -> Result<Arc<dyn TokenCredential>, SetupError> {
        let mut cloud = CustomConfiguration::default();
        cloud.authority_host = options.authority_host().into();
        let client_options = ClientOptions {
            transport: Some(Transport::new(http)),
            cloud: Some(Arc::new(cloud.into())),
            // The request that needs the token is retried as a whole.
            retry: RetryOptions::none(),
            ..ClientOptions::default()
        };
        let tenant = || required(&options.tenant_id, "tenant-id");
        let client = || required(&options.client_id, "client-id");
        let source: Result<Arc<dyn TokenCredential>, _> = match required(&options.credential, "credential")? {
            CredentialKind::WorkloadIdentity => {
                WorkloadIdentityCredential::new(Some(WorkloadIdentityCredentialOptions {
                    credential_options: ClientAssertionCredentialOptions { client_options },
                    tenant_id: Some(tenant()?),
                    client_id: Some(client()?),
                    token_file_path: Some(required(&options.federated_token_file, "federated-token-file")?),
                }))
                .map(|source| source as _)
            }
            CredentialKind::ManagedIdentity => {
                let user_assigned_id = options.client_id.clone().map(UserAssignedId::ClientId);
                let options = ManagedIdentityCredentialOptions { user_assigned_id, client_options };
                ManagedIdentityCredential::new(Some(options)).map(|source| source as _)
            }
            CredentialKind::ClientSecret => {
                let secret = client_secret(options.client_secret_file.as_deref())?;
                let options = ClientSecretCredentialOptions { client_options };
                ClientSecretCredential::new(&tenant()?, client()?, secret, Some(options))
                    .map(|source| source as _)
            }
        };
        source.map_err(|error| SetupError::Credential(with_sources(&error)))
    }

    pub async fn token(&self) -> Result<Secret, ArmError> {
        let source = self.source.lock().clone();
        source.get_token(&[&self.scope], None).await.map(|access| access.token).map_err(|error| {
            self.renew();
            ArmError::Credential(with_sources(&error).replace('\n', " "))
        })
    }
}

/// The secret has no flag of its own, which would show it in the process list.
fn client_secret(file: Option<&Path>) -> Result<Secret, SetupError> {
    let text = match file {
        Some(path) => std::fs::read_to_string(path).map_err(|error| SetupError::File(path.into(), error))?,
        None => std::env::var("AZURE_CLIENT_SECRET").map_err(|_| {
            SetupError::Credential("set AZURE_CLIENT_SECRET or --azure-client-secret-file".into())
        })?,
    };
    Ok(Secret::new(text.trim().to_owned()))
}

/// Lets azure_identity use Tenon's HTTP client, with its timeouts and certificate roots.
#[derive(Debug)]
pub(super) struct SharedHttp(pub Arc<dyn super::Transport>, pub Duration);

#[async_trait::async_trait]
impl HttpClient for SharedHttp {
    async fn execute_request(&self, request: &Request) -> azure_core_v1::Result<AsyncRawResponse> {
        let mut outgoing =
            http::Request::builder().method(request.method().as_str()).uri(request.url().as_str());
        for (name, value) in request.headers().iter() {
            outgoing = outgoing.header(name.as_str(), value.as_str());
        }
        let reply = super::transport::exchange(&*self.0, outgoing.body(request.body().into()), self.1).await;
        let reply = reply.map_err(|cause| azure_core_v1::Error::with_message(ErrorKind::Io, cause))?;
        Ok(AsyncRawResponse::from_bytes(reply.status().as_u16().into(), Headers::new(), reply.into_body()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Answers every request with a token, in memory.
    #[derive(Debug, Default)]
    struct Recorder(Mutex<Vec<(url::Url, String)>>);

    #[async_trait::async_trait]
    impl HttpClient for Recorder {
        async fn execute_request(&self, request: &Request) -> azure_core_v1::Result<AsyncRawResponse> {
            let body = String::from_utf8(bytes::Bytes::from(request.body()).into()).unwrap();
            self.0.lock().push((request.url().clone(), body));
            let reply = match request.method() {
                azure_core_v1::http::Method::Get => {
                    r#"{"access_token":"t","expires_on":"4102444800","token_type":"Bearer","resource":"r"}"#
                }
                _ => r#"{"access_token":"t","expires_in":3600,"ext_expires_in":3600,"token_type":"Bearer"}"#,
            };
            Ok(AsyncRawResponse::from_bytes(200.into(), Headers::new(), reply))
        }
    }

    async fn only_request(flags: &[&str]) -> (url::Url, String) {
        let recorder = Arc::new(Recorder::default());
        let identity = ["--azure-tenant-id=tenant", "--azure-client-id=client"];
        let options = Options::from_flags(identity.iter().chain(flags)).unwrap();
        let credential = Credential::new(&options, recorder.clone()).unwrap();
        for _ in 0..2 {
            assert_eq!(credential.token().await.unwrap().secret(), "t");
        }
        let mut requests = recorder.0.lock();
        assert_eq!(requests.len(), 1, "the token is cached");
        requests.remove(0)
    }

    fn file(text: &str) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        file
    }

    #[tokio::test]
    async fn workload_identity_presents_the_token_file_to_a_sovereign_authority() {
        let token = file("projected");
        let flag = format!("--azure-federated-token-file={}", token.path().display());
        let (url, body) =
            only_request(&["--azure-credential=workload-identity", "--azure-cloud=china", &flag]).await;
        assert_eq!(url.as_str(), "https://login.chinacloudapi.cn/tenant/oauth2/v2.0/token");
        assert!(body.contains("client_assertion=projected"), "{body}");
        assert!(body.contains("scope=https%3A%2F%2Fmanagement.chinacloudapi.cn%2F.default"), "{body}");
    }

    #[tokio::test]
    async fn a_rotated_token_file_is_read_when_the_old_token_is_refused() {
        let (token, recorder) = (file("first"), Arc::new(Recorder::default()));
        let flag = format!("--azure-federated-token-file={}", token.path().display());
        let flags =
            ["--azure-credential=workload-identity", "--azure-tenant-id=t", "--azure-client-id=c", &flag];
        let credential = Credential::new(&Options::from_flags(flags).unwrap(), recorder.clone()).unwrap();
        credential.token().await.unwrap();
        std::fs::write(&token, "second").unwrap();
        credential.renew();
        credential.token().await.unwrap();
        assert!(recorder.0.lock()[1].1.contains("client_assertion=second"));
    }

    #[tokio::test]
    async fn a_client_secret_comes_from_its_file() {
        let secret = file("s3cret\n");
        let flag = format!("--azure-client-secret-file={}", secret.path().display());
        let (url, body) =
            only_request(&["--azure-credential=client-secret", "--azure-cloud=us-government", &flag]).await;
        assert_eq!(url.host_str(), Some("login.microsoftonline.us"));
        assert!(body.contains("client_secret=s3cret&"), "{body}");
    }

    #[tokio::test]
    async fn managed_identity_asks_for_the_named_identity() {
        let (url, _) = only_request(&["--azure-credential=managed-identity"]).await;
        assert_eq!(url.path(), "/metadata/identity/oauth2/token");
        assert!(url.query_pairs().any(|(key, value)| key == "client_id" && value == "client"));
    }

    #[test]
    fn no_credential_is_guessed() {
        let options = Options { credential: None, ..Options::from_flags([""; 0]).unwrap() };
        let error = Credential::new(&options, Arc::new(Recorder::default())).err().unwrap();
        assert_eq!(error.to_string(), "set --azure-credential or AZURE_CREDENTIAL");
    }
}
