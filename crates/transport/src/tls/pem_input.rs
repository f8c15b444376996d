//! Reads certificates and private keys in PEM form.

use std::borrow::Cow;
use std::fmt::Display;
use std::io;
use std::path::Path;

use pem::{Pem, PemError};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::{Error, ErrorKind};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
const NONE_FOUND: &str = "it holds none in PEM form";

/// Where the PEM blocks are. In each method, `role` says what they are for, as errors put it.
#[derive(Clone, Copy)]
pub(super) enum PemInput<'a> {
    File(&'a Path),
    /// A file whose earlier contents are in use.
    Renewal(&'a Path),
    Text(&'a [u8]),
}

impl PemInput<'_> {
    /// Gives at least one certificate.
    pub(super) fn certificates(self, role: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
        let mut found = Vec::new();
        for block in self.blocks(role)? {
            match block.tag() {
                "CERTIFICATE" => found.push(block.into_contents().into()),
                // Passing over these would leave out a certificate that the user meant to give.
                tag @ ("TRUSTED CERTIFICATE" | "X509 CERTIFICATE" | "PKCS7") => {
                    let problem = format!("it has a {tag} block; convert that to CERTIFICATE");
                    return Err(self.error(role, problem));
                }
                _ => {}
            }
        }
        if found.is_empty() { Err(self.error(role, NONE_FOUND)) } else { Ok(found) }
    }

    /// Gives the first key that is not encrypted.
    pub(super) fn private_key(self) -> Result<PrivateKeyDer<'static>, Error> {
        let mut problem = NONE_FOUND.to_owned();
        for block in self.blocks("key")? {
            let der = block.contents().to_vec();
            match block.tag() {
                _ if is_encrypted(&block) => {
                    let path = if let Self::File(path) | Self::Renewal(path) = self {
                        path
                    } else {
                        Path::new("FILE")
                    };
                    problem = format!(
                        "it is encrypted; decrypt it with `openssl pkey -in {path:?} -out plain.key`"
                    );
                }
                "PRIVATE KEY" => return Ok(PrivateKeyDer::Pkcs8(der.into())),
                "RSA PRIVATE KEY" => return Ok(PrivateKeyDer::Pkcs1(der.into())),
                "EC PRIVATE KEY" => return Ok(PrivateKeyDer::Sec1(der.into())),
                _ => {}
            }
        }
        Err(self.error("key", problem))
    }

    pub(super) fn error(self, role: &str, problem: impl Display) -> Error {
        let message = match self {
            Self::File(path) | Self::Renewal(path) => {
                format!("cannot use {path:?} as the TLS {role}: {problem}")
            }
            Self::Text(_) => format!("cannot use the text given as the TLS {role}: {problem}"),
        };
        Error::new(ErrorKind::InvalidFile, message)
    }

    fn blocks(self, role: &str) -> Result<Vec<Pem>, Error> {
        let unreadable = |cause: io::Error| {
            let mut error = self.error(role, &cause);
            error.source = Some(cause.into());
            error
        };
        let bytes: Cow<'_, [u8]> = match self {
            Self::File(path) | Self::Renewal(path) => {
                std::fs::read(path).map_err(unreadable)?.into()
            }
            Self::Text(bytes) => bytes.into(),
        };
        if bytes.contains(&0) {
            return Err(self.error(role, "it is binary or UTF-16, and must be PEM in UTF-8"));
        }
        let text = String::from_utf8_lossy(&bytes);
        let damaged = |at: usize, damage: &str| {
            let line = text[..at].matches('\n').count() + 1;
            self.error(role, format!("the PEM block at line {line} is damaged: {damage}"))
        };
        // One block at a time, since `pem::parse_many` gives no line and skips one that is cut short.
        let parse = |(at, _)| pem::parse(&text[at..]).map_err(|e| damaged(at, describe(&e)));
        let blocks = text.match_indices(BEGIN).map(parse).collect::<Result<_, _>>()?;
        match unmatched_end(&text) {
            Some(at) => Err(damaged(at, "it ends there, and has no intact BEGIN line")),
            None => Ok(blocks),
        }
    }
}

/// Finds the end of a block whose first line is damaged, which the parser takes for a comment.
fn unmatched_end(text: &str) -> Option<usize> {
    let mut previous_end = 0;
    let mut ends = text.match_indices(END).map(|(at, _)| at);
    ends.find(|&at| !text[std::mem::replace(&mut previous_end, at)..at].contains(BEGIN))
}

/// PKCS #8 says so in the label, and OpenSSL's traditional form in a header.
fn is_encrypted(block: &Pem) -> bool {
    block.tag() == "ENCRYPTED PRIVATE KEY"
        || block.headers().get("Proc-Type").is_some_and(|value| value.ends_with("ENCRYPTED"))
}

/// The library's own messages quote the input, which may be a secret key.
fn describe(error: &PemError) -> &'static str {
    match error {
        PemError::InvalidData(_) | PemError::NotUtf8(_) => "it is cut short, or is not base64",
        // The library takes whatever precedes an empty line for headers.
        PemError::InvalidHeader(_) => "it has an empty line inside, which must be removed",
        _ => "it has no END line that matches its BEGIN line",
    }
}
