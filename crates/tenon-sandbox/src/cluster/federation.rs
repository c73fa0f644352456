//! Azure's side of workload identity: it trusts the tokens that the cluster signs for one ServiceAccount.

use base64::prelude::*;
use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use serde::Deserialize;

use crate::CONTROLLER_USER;

const AUDIENCE: &str = "api://AzureADTokenExchange";

#[derive(Clone)]
pub(crate) struct FederatedCredential {
    /// The key that verifies the cluster's ServiceAccount tokens.
    pub public_key: Vec<u8>,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    aud: Vec<String>,
    exp: i64,
}

impl FederatedCredential {
    pub fn accepts(&self, token: &str) -> bool {
        self.verify(token).is_some_and(|claims| {
            claims.sub == CONTROLLER_USER
                && claims.aud.iter().any(|audience| audience == AUDIENCE)
                && claims.exp > tenon_runtime::now().as_second()
        })
    }

    fn verify(&self, token: &str) -> Option<Claims> {
        let decode = |part| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
        let (signed, signature) = token.rsplit_once('.')?;
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &self.public_key);
        key.verify(signed.as_bytes(), &decode(signature)?).ok()?;
        serde_json::from_slice(&decode(signed.split_once('.')?.1)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use ring::rand::SystemRandom;
    use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as SIGNING, EcdsaKeyPair, KeyPair};
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_token_needs_the_clusters_signature_and_the_right_subject_audience_and_time() {
        let random = SystemRandom::new();
        let [key, other_key] = [(); 2].map(|()| {
            let document = EcdsaKeyPair::generate_pkcs8(&SIGNING, &random).unwrap();
            EcdsaKeyPair::from_pkcs8(&SIGNING, document.as_ref(), &random).unwrap()
        });
        let credential = FederatedCredential { public_key: key.public_key().as_ref().to_vec() };
        let accepts = |key: &EcdsaKeyPair, field: &str, value: Value| {
            let mut claims = json!({"sub": CONTROLLER_USER, "aud": [AUDIENCE], "exp": i64::MAX});
            claims[field] = value;
            let signed = format!("header.{}", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
            let signature = BASE64_URL_SAFE_NO_PAD.encode(key.sign(&random, signed.as_bytes()).unwrap());
            credential.accepts(&format!("{signed}.{signature}"))
        };
        assert!(accepts(&key, "iat", json!(0)));
        assert!(!accepts(&other_key, "iat", json!(0)));
        assert!(!accepts(&key, "sub", json!("system:serviceaccount:default:default")));
        assert!(!accepts(&key, "aud", json!(["https://kubernetes.default.svc"])));
        assert!(!accepts(&key, "exp", json!(1)));
        assert!(!credential.accepts("no token"));
    }
}
