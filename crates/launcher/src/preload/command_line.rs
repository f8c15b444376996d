//! Splits a Python command line where the interpreter's own options end.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct CommandLine {
    pub(super) options: Vec<OsString>,
    /// A script, or `-m` or `-c` with its value, and then the arguments.
    pub(super) target: Vec<OsString>,
}

impl CommandLine {
    /// The error says why this is nothing that a preloaded interpreter can run.
    pub(super) fn parse<'a>(
        program: &OsStr,
        args: impl IntoIterator<Item = &'a OsStr>,
    ) -> Result<Self, String> {
        let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
        if !name.contains("python") || name.contains("ipython") {
            return Err(format!("{program:?} is not Python"));
        }
        let (mut args, mut options) = (args.into_iter(), Vec::new());
        let missing = || "Python is given no script".to_owned();
        let start: Vec<OsString> = loop {
            let arg = args.next().ok_or_else(missing)?;
            let letters = match arg.as_bytes() {
                b"--" => break vec![args.next().ok_or_else(missing)?.into()],
                b"--check-hash-based-pycs" => {
                    options.extend([arg].into_iter().chain(args.next()).map(Into::into));
                    continue;
                }
                [b'-', letters @ ..] => letters,
                _ => break vec![arg.into()],
            };
            // Any of these four takes the rest of the word, or else the next one.
            let at = letters.iter().position(|letter| b"cmWX".contains(letter));
            let (switches, valued) = letters.split_at(at.unwrap_or(letters.len()));
            if letters.is_empty() || !switches.iter().all(|s| b"bBdEIOPqRsSuv".contains(s)) {
                return Err(format!("Python's option {arg:?} is not supported"));
            }
            let flag = |letters: &[u8]| OsStr::from_bytes(&[b"-", letters].concat()).to_owned();
            options.extend((!switches.is_empty()).then(|| flag(switches)));
            let Some((letter, attached)) = valued.split_at_checked(1) else { continue };
            let value = Some(OsStr::from_bytes(attached)).filter(|value| !value.is_empty());
            let pair = [flag(letter), value.or_else(|| args.next()).ok_or_else(missing)?.into()];
            match letter {
                b"c" | b"m" => break pair.into(),
                _ => options.extend(pair),
            }
        };
        Ok(Self { options, target: start.into_iter().chain(args.map(Into::into)).collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<[String; 2], String> {
        let mut words = line.split(' ').map(OsStr::new);
        let CommandLine { options, target } = CommandLine::parse(words.next().unwrap(), words)?;
        Ok([options, target].map(|words| words.join(OsStr::new(" ")).into_string().unwrap()))
    }

    #[test]
    fn options_end_where_python_ends_them() {
        for (line, options, target) in [
            ("python a.py -u", "", "a.py -u"),
            ("/bin/python3.12 -u -W error -Xdev a.py", "-u -W error -X dev", "a.py"),
            ("python -Oum pkg.mod -m", "-Ou", "-m pkg.mod -m"),
            ("python -mpkg x", "", "-m pkg x"),
            ("python -W -m -- -a.py", "-W -m", "-a.py"),
        ] {
            assert_eq!(parse(line).unwrap(), [options, target]);
        }
        for line in ["sh a.sh", "./a.py", "python", "python -m", "python -", "python -i a.py"] {
            parse(line).unwrap_err();
        }
    }
}
