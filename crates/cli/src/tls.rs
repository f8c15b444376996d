use std::path::PathBuf;

use musterpoint::Security;

use crate::failure::{Failure, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Mutual TLS")]
pub(crate) struct TlsOptions {
    /// This side's PEM certificate [default: $TORCH_TCPSTORE_TLS_CERT]
    #[arg(long, global = true, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key [default: $TORCH_TCPSTORE_TLS_KEY]
    #[arg(long, global = true, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The CA that signs the other side's certificate [default: $TORCH_TCPSTORE_TLS_CA]
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

impl TlsOptions {
    /// As in PyTorch, the flags and the variables are not mixed.
    pub(crate) fn security(&self) -> Result<Security> {
        use musterpoint::transport::ErrorKind::{InvalidFile, Unsupported};

        let loaded = match (self.files()?, Security::from_env()) {
            // Whoever set a pre-shared key expects it to be checked, flags or not.
            (_, Err(error)) if error.kind() == Unsupported => Err(error),
            (Some([cert, key, ca]), _) => Security::mutual_tls(cert, key, ca),
            (None, from_env) => from_env,
        };
        loaded.map_err(|error| {
            if error.kind() == InvalidFile { error.into() } else { Failure::usage(error) }
        })
    }

    /// The flags as the variables that child processes understand.
    #[cfg(unix)]
    pub(crate) fn variables(&self) -> Result<Vec<(String, std::ffi::OsString)>> {
        let files = ["CERT", "KEY", "CA"].into_iter().zip(self.files()?.into_iter().flatten());
        files
            .map(|(name, path)| {
                Ok((format!("TORCH_TCPSTORE_TLS_{name}"), std::path::absolute(path)?.into()))
            })
            .collect()
    }

    pub(crate) fn files(&self) -> Result<Option<[&PathBuf; 3]>> {
        match [&self.tls_cert, &self.tls_key, &self.tls_ca] {
            [Some(cert), Some(key), Some(ca)] => Ok(Some([cert, key, ca])),
            [None, None, None] => Ok(None),
            _ => Err(Failure::usage("mutual TLS needs all of --tls-cert, --tls-key and --tls-ca")),
        }
    }
}
