//! A trusted CA with its dates, which rustls does not keep.

use musterpoint_util::Printable;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use x509_cert::der::Decode;

use super::Certificate;
use super::pem_input::PemInput;
use crate::Error;

#[derive(Debug)]
pub(super) struct TrustedCa {
    pub(super) cert: Certificate,
    /// Holds this CA alone.
    root: RootCertStore,
}

impl TrustedCa {
    /// Reads a bundle of CAs, of which at least one must not have expired.
    pub(super) fn load_all(input: PemInput<'_>) -> Result<Vec<Self>, Error> {
        let invalid = |cause| input.error("CA", cause);
        let bundle = input.certificates("CA")?.into_iter().map(Self::parse);
        let bundle: Vec<_> = bundle.collect::<Result<_, _>>().map_err(invalid)?;
        let now = UnixTime::now();
        match bundle.iter().max_by_key(|ca| ca.not_after()) {
            Some(last) if last.not_after() < now => Err(invalid(last.date_problem(now).into())),
            _ => Ok(bundle),
        }
    }

    fn parse(der: CertificateDer<'_>) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let mut root = RootCertStore::empty();
        root.add(der.clone())?;
        Ok(Self { cert: Certificate::from_der(&der)?, root })
    }

    pub(super) fn is_valid_at(&self, now: UnixTime) -> bool {
        let not_before = self.cert.tbs_certificate().validity().not_before.to_unix_duration();
        (UnixTime::since_unix_epoch(not_before)..=self.not_after()).contains(&now)
    }

    /// Says why a CA is not valid at `now`.
    pub(super) fn date_problem(&self, now: UnixTime) -> String {
        let fields = self.cert.tbs_certificate();
        let (subject, dates) = (fields.subject().to_string(), fields.validity());
        let subject = Printable(subject.as_bytes());
        if now > self.not_after() {
            format!("the CA \"{subject}\" expired on {}", dates.not_after)
        } else {
            format!("the CA \"{subject}\" is not valid before {}", dates.not_before)
        }
    }

    pub(super) fn not_after(&self) -> UnixTime {
        let not_after = self.cert.tbs_certificate().validity().not_after;
        UnixTime::since_unix_epoch(not_after.to_unix_duration())
    }
}

pub(super) fn root_store<'a>(cas: impl IntoIterator<Item = &'a TrustedCa>) -> RootCertStore {
    cas.into_iter().flat_map(|ca| ca.root.roots.iter().cloned()).collect()
}
