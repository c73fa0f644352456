//! The hash by which a k3s token pins the cluster's CA.

use x509_parser::pem::Pem;

/// k3s hashes the text of a lone certificate, but for a bundle the DER of the root that signed the first one.
pub(super) fn ca_hash(bundle: &str) -> String {
    let blocks: Vec<_> = Pem::iter_from_buffer(bundle.as_bytes()).map_while(Result::ok).collect();
    let certificates: Vec<_> =
        blocks.iter().filter_map(|pem| Some((pem.parse_x509().ok()?, &pem.contents))).collect();
    let chain = std::iter::successors(certificates.first(), |(child, _)| {
        let issuer = certificates.iter().find(|(parent, _)| parent.subject() == child.issuer());
        issuer.filter(|_| child.subject() != child.issuer())
    });
    // The limit ends a chain whose certificates sign each other.
    let root = chain.take(certificates.len()).last().filter(|_| certificates.len() > 1);
    crate::sha256_hex(root.map_or(bundle.as_bytes(), |(_, der)| der.as_slice()))
}
