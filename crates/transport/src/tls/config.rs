//! From PEM files to rustls's settings for both sides.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use crate::Error;

pub(super) fn load(
    cert: &Path,
    key: &Path,
    ca: &Path,
) -> Result<(ClientConfig, ServerConfig), Error> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is small and portable"
    )]
    let provider = Arc::new(ring::default_provider());

    let chain: Vec<CertificateDer<'_>> = read("certificate", cert)?;
    ParsedCertificate::try_from(&chain[0]).map_err(|error| {
        let advice = "it must be X.509 version 3, which `openssl x509` makes only with extensions";
        Error::in_file("certificate", cert, format!("{error}; {advice}"))
    })?;
    let secret: PrivateKeyDer<'_> = read("key", key)?.swap_remove(0);
    let identity =
        CertifiedKey::from_der(chain, secret, &provider).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                Error::in_file("key", key, "it does not match the certificate")
            }
            error => Error::in_file("key", key, error),
        })?;
    let identity = Arc::new(SingleCertAndKey::from(identity));

    let mut roots = RootCertStore::empty();
    for root in read("CA", ca)? {
        roots.add(root).map_err(|error| Error::in_file("CA", ca, error))?;
    }
    let roots = Arc::new(roots);
    let clients =
        WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build();
    let clients = clients.map_err(|error| Error::in_file("CA", ca, error))?;
    let servers = AnyHostOfCa { roots, algorithms: provider.signature_verification_algorithms };

    let versions = "ring supports the default versions";
    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .expect(versions)
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(servers))
        .with_client_cert_resolver(identity.clone());
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect(versions)
        .with_client_cert_verifier(clients)
        .with_cert_resolver(identity);
    // A resumed session would skip the check of a certificate that has expired since.
    client.resumption = Resumption::disabled();
    server.session_storage = Arc::new(NoServerSessionStorage {});
    server.send_tls13_tickets = 0;
    Ok((client, server))
}

/// Gives at least one item.
fn read<T: PemObject>(what: &str, path: &Path) -> Result<Vec<T>, Error> {
    let text = std::fs::read(path).map_err(|error| Error::in_file(what, path, error))?;
    // Editors add a byte-order mark and YAML adds indentation, and the parser takes neither.
    let text = String::from_utf8_lossy(&text);
    let lines: Vec<_> =
        text.trim_start_matches('\u{feff}').split(['\r', '\n']).map(str::trim).collect();
    match T::pem_slice_iter(lines.join("\n").as_bytes()).collect::<Result<Vec<_>, pem::Error>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        Ok(_) => {
            Err(Error::in_file(what, path, "it holds none in unencrypted PEM form, as UTF-8 text"))
        }
        Err(_) => Err(Error::in_file(what, path, "its PEM text is damaged")),
    }
}

/// Checks a server's chain, dates and signatures, and not its name.
///
/// That is PyTorch's rule: the ranks of a job share certificates, and reach each other by address.
#[derive(Debug)]
struct AnyHostOfCa {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyHostOfCa {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let cert = ParsedCertificate::try_from(end_entity)?;
        verify_server_cert_signed_by_trust_anchor(
            &cert,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
