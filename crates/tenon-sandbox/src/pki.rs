//! Certificates and keys, all ECDSA P-256.

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose, PublicKeyData,
};

use crate::support::sha256_hex;

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
pub(crate) struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Result<Self> {
        let mut params = subject(name, None);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    pub fn identity(&self) -> Identity {
        Identity { certificate: self.0.pem(), key: self.0.key().serialize_pem() }
    }

    /// The hash of the public key, as kubeadm pins it.
    pub fn pin(&self) -> String {
        format!("sha256:{}", sha256_hex(&self.0.key().subject_public_key_info()))
    }

    /// The hashes of the certificate that a k3s token may carry: of its PEM file, or of its DER.
    pub fn digests(&self) -> [String; 2] {
        [sha256_hex(self.0.pem().as_bytes()), sha256_hex(self.0.der())]
    }

    pub fn loopback_server(&self) -> Result<Identity> {
        // The last is the Service `kubernetes`, which a guest forwards to the host's loopback.
        let mut params = CertificateParams::new(["127.0.0.1", "localhost", "10.96.0.1"].map(str::to_owned))?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        self.issue(&params)
    }

    pub fn administrator(&self, user: &str) -> Result<Identity> {
        let mut params = subject(user, Some("system:masters"));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.issue(&params)
    }

    fn issue(&self, params: &CertificateParams) -> Result<Identity> {
        let key = KeyPair::generate()?;
        Ok(Identity { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}

/// The certificate of a new CA, in PEM.
pub fn new_ca_certificate() -> Result<String> {
    Ok(Authority::new("tenon-sandbox")?.identity().certificate)
}

/// A kubelet's certificate request, and its key.
pub(crate) fn node_request(node: &str) -> Result<(String, String)> {
    let key = KeyPair::generate()?;
    let request = subject(&format!("system:node:{node}"), Some("system:nodes")).serialize_request(&key)?;
    Ok((request.pem()?, key.serialize_pem()))
}

fn subject(name: &str, group: Option<&str>) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    if let Some(group) = group {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    params.distinguished_name.push(DnType::CommonName, name);
    params
}
