//! How Eitri's two HTTP clients, the hub's and `bench`'s, speak TLS.

use std::sync::Arc;

use ureq::tls::{RootCerts, TlsConfig};

/// It trusts the system's certificates, so a company's proxy and `SSL_CERT_FILE` work.
pub fn config() -> TlsConfig {
    #[allow(
        deprecated,
        reason = "only aws-lc has post-quantum key exchange; Cargo.toml says why we go without"
    )]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(RootCerts::PlatformVerifier)
        .build()
}
