//! Finds the script in a worker's command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The script, module or program that `words` run, and its arguments.
///
/// What comes before it does not count, such as the interpreter's path or `numactl` with its options.
pub(crate) fn script_of(words: &[OsString]) -> (&OsStr, &[OsString]) {
    let is_script = |word: &OsString| {
        !word.as_bytes().contains(&b' ')
            && Path::new(word).extension().is_some_and(|kind| kind == "py" || kind == "sh")
    };
    let start = (0..words.len()).find_map(|at| match python_options(&words[at..]) {
        Ok(options) => Some(at + 1 + options.len()),
        Err(_) => is_script(&words[at]).then_some(at),
    });
    let start = start.unwrap_or(0);
    let start = start + usize::from(words[start] == "-m" && start + 1 < words.len());
    (&words[start], &words[start + 1..])
}

/// The interpreter's own options, which end before the script, `-m` or `-c`. The error says why
/// `words` do not run one of those with Python.
pub(crate) fn python_options(words: &[OsString]) -> Result<&[OsString], String> {
    let (program, args) = words.split_first().expect("a command line has a program");
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    if !name.contains("python") || name.contains("ipython") || name.ends_with(".py") {
        return Err(format!("{program:?} is not Python"));
    }
    let mut at = 0;
    while let Some(arg) = args.get(at) {
        at += match arg.as_bytes() {
            b"--" if at + 1 < args.len() => return Ok(&args[..=at]),
            b"--check-hash-based-pycs" => 2,
            [b'-', letters @ ..] => {
                // Any of these four takes the rest of the word, or else the next one.
                let valued = letters.iter().position(|letter| b"cmWX".contains(letter));
                let (switches, valued) = letters.split_at(valued.unwrap_or(letters.len()));
                if letters.is_empty() || !switches.iter().all(|s| b"bBdEIOPqRsSuv".contains(s)) {
                    return Err(format!("Python's option {arg:?} is not supported"));
                }
                match valued {
                    [b'c' | b'm'] if at + 1 == args.len() => break,
                    [b'c' | b'm', ..] => return Ok(&args[..at]),
                    [_] => 2,
                    _ => 1,
                }
            }
            _ => return Ok(&args[..at]),
        };
    }
    Err("Python is given no script".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn options_end_where_python_ends_them() {
        for (line, count) in [
            ("python a.py -u", 0),
            ("/bin/python3.12 -u -W error -Xdev a.py", 4),
            ("python -u -Om pkg.mod -m", 1),
            ("python -mpkg x", 0),
            ("python -W -m -- -a.py", 3),
        ] {
            assert_eq!(python_options(&words(line)).map(<[_]>::len), Ok(count), "{line}");
        }
        for line in ["sh a.sh", "./a.py", "python", "python -m", "python -", "python -i a.py"] {
            python_options(&words(line)).unwrap_err();
        }
    }

    #[test]
    fn the_script_is_found_behind_whatever_starts_it() {
        for (line, script) in [
            ("/opt/bin/python3 -u src/train.py --lr 1", "src/train.py --lr 1"),
            ("numactl -N 1 python -m pkg.train a.py", "pkg.train a.py"),
            ("python app x", "app x"),
            ("uv run train.py x", "train.py x"),
            ("bash go.sh x", "go.sh x"),
            ("./trainer --lang python", "./trainer --lang python"),
        ] {
            let line = words(line);
            let (found, arguments) = script_of(&line);
            assert_eq!([&[found.to_owned()], arguments].concat(), words(script));
        }
    }
}
