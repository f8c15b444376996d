//! Our errors as the exceptions of `musterpoint._errors`.

use std::io;

use bytes::Bytes;
use musterpoint::{connector, rendezvous, store};
use pyo3::import_exception;
use pyo3::prelude::*;

use crate::arguments::invalid;

import_exception!(musterpoint._errors, Error);
import_exception!(musterpoint._errors, Disconnected);
import_exception!(musterpoint._errors, JobFailed);
import_exception!(musterpoint._errors, JobStopped);
import_exception!(musterpoint._errors, LockLost);
import_exception!(musterpoint._errors, MemberLost);
import_exception!(musterpoint._errors, RoundEnded);
import_exception!(musterpoint._errors, Timeout);

fn timeout(message: String, ranks: Vec<usize>, keys: &[Bytes]) -> PyErr {
    Timeout::new_err((message, ranks, keys.to_vec()))
}

pub(crate) fn of_store(error: store::Error) -> PyErr {
    use store::ErrorKind::*;

    let message = error.to_string();
    match error.kind() {
        TimedOut => timeout(message, Vec::new(), error.absent_keys()),
        Connect if error.connect_error().is_some_and(is_timeout) => {
            timeout(message, Vec::new(), &[])
        }
        Connect | Disconnected => self::Disconnected::new_err(message),
        TooLarge => invalid(message),
        _ => Error::new_err(message),
    }
}

pub(crate) fn of_group(error: rendezvous::Error) -> PyErr {
    use rendezvous::ErrorKind::*;

    let (message, ranks) = (error.to_string(), Vec::from_iter(error.lost_ranks().iter()));
    match error.kind() {
        TimedOut => timeout(message, ranks, &[]),
        Store => Disconnected::new_err((message, ranks)),
        MemberLost => self::MemberLost::new_err((message, ranks)),
        RoundEnded => self::RoundEnded::new_err((message, ranks)),
        JobFailed => self::JobFailed::new_err((message, ranks)),
        Stopped => JobStopped::new_err(message),
        LockLost => self::LockLost::new_err(message),
        InvalidInput => invalid(message),
        _ => Error::new_err((message, ranks)),
    }
}

pub(crate) fn misuse(message: &'static str) -> PyErr {
    Error::new_err(message)
}

fn is_timeout(error: &connector::Error) -> bool {
    error.kind() == connector::ErrorKind::TimedOut
}

/// An `OSError`, with the number that callers look for when a port is taken.
pub(crate) fn of_system(error: impl Into<io::Error>) -> PyErr {
    let error = error.into();
    #[cfg(unix)]
    if error.kind() == io::ErrorKind::AddrInUse {
        let number = nix::errno::Errno::EADDRINUSE as i32;
        return pyo3::exceptions::PyOSError::new_err((number, error.to_string()));
    }
    error.into()
}
