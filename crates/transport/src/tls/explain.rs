//! Puts the failure of a TLS connection into plain words.

use std::io;
use std::time::Duration;

use musterpoint_util::Printable;
use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage, NoCertificatesPresented};
use rustls::pki_types::UnixTime;
use rustls::{AlertDescription as Alert, CertificateError};
use x509_cert::der::DateTime;

use super::verifier::CertificateProblem;

/// A peer with such a key stops before it shows its certificate, so we can only suggest the cause.
const UNSUPPORTED_KEYS: &str = "a P-521 or RSA-PSS key, which is not supported";

/// Leaves an error that is not from rustls as it is.
pub(crate) fn explain(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        return io::Error::new(error.kind(), "the peer closed the connection without ending TLS");
    }
    let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref()) else { return error };
    let message = match cause {
        InvalidCertificate(CertificateError::Other(other))
            if other.0.is::<CertificateProblem>() =>
        {
            format!("TLS failed: the peer's certificate cannot be accepted: {other}")
        }
        // The cause may quote names from the peer's certificate.
        _ => {
            format!("TLS failed: {} ({})", meaning(cause), Printable(cause.to_string().as_bytes()))
        }
    };
    io::Error::new(error.kind(), message)
}

fn meaning(cause: &rustls::Error) -> String {
    let meaning = match cause {
        NoCertificatesPresented => {
            &format!("the peer showed no certificate: it has none, or has {UNSUPPORTED_KEYS}")
        }
        InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "the peer's certificate is from another CA"
        }
        InvalidCertificate(CertificateError::Expired) => "the peer's certificate has expired",
        InvalidCertificate(CertificateError::ExpiredContext { not_after, .. }) => {
            &format!("the peer's certificate has expired, on {}", date(*not_after))
        }
        InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. }) => {
            &format!("the peer's certificate is not valid before {}", date(*not_before))
        }
        InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        ) => "the peer's certificate is for another host",
        InvalidCertificate(
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => "the peer's certificate has an unsupported algorithm, or is from another CA",
        InvalidCertificate(_) => "the peer's certificate cannot be accepted",
        AlertReceived(Alert::CertificateRequired) => "the peer requires a certificate",
        AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "the peer trusts another CA than ours"
        }
        AlertReceived(Alert::CertificateExpired) => {
            "the peer says that our certificate has expired"
        }
        AlertReceived(Alert::BadCertificate) => {
            "the peer refuses our certificate, as for another host"
        }
        AlertReceived(Alert::CertificateUnknown) => {
            "the peer cannot accept our certificate or its CA, and its log says why"
        }
        AlertReceived(Alert::HandshakeFailure) => {
            &format!("the peers could not agree; the peer may have {UNSUPPORTED_KEYS}")
        }
        AlertReceived(Alert::ProtocolVersion) | InvalidMessage(_) => {
            "the peer uses plain text, or an old version of TLS"
        }
        _ => "the peers could not agree",
    };
    meaning.to_owned()
}

fn date(time: UnixTime) -> DateTime {
    DateTime::from_unix_duration(Duration::from_secs(time.as_secs())).unwrap_or(DateTime::INFINITY)
}
