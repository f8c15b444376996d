//! PyTorch's rules for the certificates of a store and its clients, which rustls does not offer.
//!
//! Host names are not checked, since the ranks of a job share certificates and reach each other by
//! address. The dates of the CA are checked, as OpenSSL does.

use std::iter;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use x509_cert::der::Decode;

use super::Certificate;
use super::algorithms::{
    SUPPORTED_KEYS, SUPPORTED_SIGNATURES, unsupported_key, unsupported_signature,
};
use super::config::provider;
use super::pem_input::PemInput;
use super::trusted_ca::{TrustedCa, root_store};

/// Checks a peer's chain, dates and signatures.
#[derive(Debug)]
pub(super) struct Verifier {
    cas: Vec<TrustedCa>,
    roots: Arc<RootCertStore>,
    subjects: Vec<DistinguishedName>,
    provider: Arc<CryptoProvider>,
}

/// A reason to refuse a certificate, for which rustls has no error of its own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct CertificateProblem(String);

impl From<CertificateProblem> for Error {
    fn from(refusal: CertificateProblem) -> Self {
        CertificateError::Other(OtherError(Arc::new(refusal))).into()
    }
}

impl Verifier {
    pub(super) fn load(ca: PemInput<'_>) -> Result<Arc<Self>, crate::Error> {
        let (cas, provider) = (TrustedCa::load_all(ca)?, provider());
        let roots = Arc::new(root_store(&cas));
        Ok(Arc::new(Self { cas, subjects: roots.subjects(), roots, provider }))
    }

    fn algorithms(&self) -> &WebPkiSupportedAlgorithms {
        &self.provider.signature_verification_algorithms
    }

    /// Runs `verify_chain`, and requires that the chain ends at a CA which is valid at `now`.
    fn verify_with_ca_dates(
        &self,
        now: UnixTime,
        verify_chain: impl Fn(Arc<RootCertStore>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        verify_chain(Arc::clone(&self.roots))?;
        // rustls does not say which CA it used, so each one that is out of date is tried alone.
        let mut outdated = self.cas.iter().filter(|ca| !ca.is_valid_at(now));
        let Some(issuer) = outdated.find(|&ca| verify_chain(root_store([ca]).into()).is_ok())
        else {
            return Ok(());
        };
        // The bundle may also hold a renewal of that CA.
        let valid = self.cas.iter().filter(|ca| ca.is_valid_at(now));
        verify_chain(root_store(valid).into())
            .map_err(|_| CertificateProblem(issuer.date_problem(now)).into())
    }

    /// Replaces a failed signature check with the name of the algorithm, where that is the cause.
    fn diagnose(
        &self,
        error: Error,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
    ) -> Error {
        let Error::InvalidCertificate(
            CertificateError::BadSignature
            | CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) = error
        else {
            return error;
        };
        let chain = iter::once(end_entity).chain(intermediates);
        let chain: Vec<_> = chain.filter_map(|der| Certificate::from_der(der).ok()).collect();
        match chain.iter().find_map(|cert| self.unsupported_algorithm(cert)) {
            Some(problem) => CertificateProblem(problem).into(),
            // The issuer has the name of one of our CAs, and another key.
            None => CertificateError::BadSignature.into(),
        }
    }

    fn unsupported_algorithm(&self, cert: &Certificate) -> Option<String> {
        let key_problem = |owner, cert| {
            let name = unsupported_key(cert, self.algorithms())?;
            Some(format!("{owner} key is {name}, which is not supported; {SUPPORTED_KEYS}"))
        };
        let signature_problem = || {
            let name = unsupported_signature(cert, self.algorithms())?;
            Some(format!(
                "it is signed with {name}, which is not supported; {SUPPORTED_SIGNATURES}"
            ))
        };
        let mut issuers = self
            .cas
            .iter()
            .filter(|ca| ca.cert.tbs_certificate().subject() == cert.tbs_certificate().issuer());
        issuers
            .find_map(|ca| key_problem("its CA's", &ca.cert))
            .or_else(|| key_problem("its", cert))
            .or_else(signature_problem)
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! handshake_signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, cert, signature, self.algorithms())
                .map_err(|error| self.diagnose(error, cert, &[]))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, cert, signature, self.algorithms())
                .map_err(|error| self.diagnose(error, cert, &[]))
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms().supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (cert, algorithms) = (ParsedCertificate::try_from(end_entity)?, self.algorithms().all);
        self.verify_with_ca_dates(now, |roots| {
            verify_server_cert_signed_by_trust_anchor(&cert, &roots, intermediates, now, algorithms)
        })
        .map(|()| ServerCertVerified::assertion())
        .map_err(|error| self.diagnose(error, end_entity, intermediates))
    }

    handshake_signature_methods!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify_with_ca_dates(now, |roots| {
            let builder = WebPkiClientVerifier::builder_with_provider(roots, self.provider.clone());
            // Building fails only if there is no CA.
            let verifier = builder.build().map_err(|_| CertificateError::UnknownIssuer)?;
            verifier.verify_client_cert(end_entity, intermediates, now).map(drop)
        })
        .map(|()| ClientCertVerified::assertion())
        .map_err(|error| self.diagnose(error, end_entity, intermediates))
    }

    handshake_signature_methods!();
}
