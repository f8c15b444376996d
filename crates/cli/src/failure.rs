use std::io::{self, Write};
use std::process::ExitCode;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

/// Why a command ends early, which decides its exit code.
#[derive(Debug)]
pub(crate) enum Failure {
    Failed(String),
    Usage(String),
    /// Whoever read stdout, such as `head`, has all that it wants.
    ReaderGone,
}

impl Failure {
    pub(crate) fn usage(message: impl ToString) -> Self {
        Self::Usage(message.to_string())
    }

    pub(crate) fn report(self) -> ExitCode {
        let (message, code) = match self {
            Self::Failed(message) => (message, 1),
            Self::Usage(message) => (message, 2),
            Self::ReaderGone => return ExitCode::SUCCESS,
        };
        _ = writeln!(io::stderr(), "error: {message}");
        ExitCode::from(code)
    }
}

/// Our errors' messages include their causes, so there is no chain to walk.
impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}
