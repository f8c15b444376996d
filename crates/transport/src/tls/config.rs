//! Builds rustls's settings for either side.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::UnixTime;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, ParsedCertificate};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig};
use x509_cert::der::Decode;

use super::Certificate;
use super::algorithms::{SUPPORTED_KEYS, rsa_bits, unsupported_key};
use super::pem_input::PemInput;
use crate::Error;

/// ring verifies signatures by larger RSA keys, but does not sign with them.
const MAX_RSA_SIGNING_BITS: usize = 4096;
const VERSIONS: &str = "ring supports the default versions";

pub(super) fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is small and portable"
    )]
    Arc::new(ring::default_provider())
}

pub(super) fn client(
    verifier: Arc<dyn ServerCertVerifier>,
    identity: Option<Arc<SingleCertAndKey>>,
) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect(VERSIONS)
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(identity),
        None => builder.with_no_client_auth(),
    };
    // A resumed session would skip the check of a certificate that has expired since.
    config.resumption = Resumption::disabled();
    config
}

pub(super) fn server(
    identity: Arc<SingleCertAndKey>,
    verifier: Option<Arc<dyn ClientCertVerifier>>,
) -> ServerConfig {
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect(VERSIONS);
    let mut config = match verifier {
        Some(verifier) => builder.with_client_cert_verifier(verifier),
        None => builder.with_no_client_auth(),
    }
    .with_cert_resolver(identity);
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
}

pub(super) fn identity(
    cert: PemInput<'_>,
    key: PemInput<'_>,
) -> Result<Arc<SingleCertAndKey>, Error> {
    let (chain, provider) = (cert.certificates("certificate")?, provider());
    ParsedCertificate::try_from(&chain[0]).map_err(|error| {
        let advice = "it must be X.509 version 3, which `openssl x509` makes only with extensions";
        cert.error("certificate", format!("{error}; {advice}"))
    })?;
    let own = Certificate::from_der(&chain[0]).ok();
    // One that is not valid yet may be, by the time that it is used. It only must not replace another.
    if let Some(end) = own.as_ref().map(|own| own.tbs_certificate().validity().not_after)
        && UnixTime::since_unix_epoch(end.to_unix_duration()) < UnixTime::now()
    {
        return Err(cert.error("certificate", format!("it expired on {end}")));
    }
    if let (PemInput::Renewal(_), Some(own)) = (cert, &own)
        && let start = own.tbs_certificate().validity().not_before
        && UnixTime::now() < UnixTime::since_unix_epoch(start.to_unix_duration())
    {
        return Err(cert.error("certificate", format!("it is not valid before {start}")));
    }
    let unsupported = own.and_then(|own| match rsa_bits(&own) {
        Some(bits) if bits > MAX_RSA_SIGNING_BITS => Some(format!("{bits}-bit RSA")),
        _ => unsupported_key(&own, &provider.signature_verification_algorithms),
    });
    match (CertifiedKey::from_der(chain, key.private_key()?, &provider), unsupported) {
        (Ok(identity), _) => Ok(Arc::new(identity.into())),
        (Err(rustls::Error::InconsistentKeys(_)), _) => {
            Err(key.error("key", "it does not match the certificate"))
        }
        (_, Some(name)) => {
            Err(key.error("key", format!("it is {name}, which is not supported; {SUPPORTED_KEYS}")))
        }
        (Err(error), None) => Err(key.error("key", error)),
    }
}
