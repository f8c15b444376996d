//! `--config FILE`: flags from a TOML file, which are put into the command line where that lacks them.

use std::any::TypeId;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use musterpoint_launcher::text::printable;
use toml::{Table, Value};

use crate::failure::{Failure, Result};

const MAX_LEN: u64 = 1 << 20;
/// The flag's own id.
const CONFIG: &str = "config";

/// Gives `words`, a command line for `cli`, with what the file adds to them. The flag belongs to
/// `subcommand`, or else to `cli` itself.
pub(crate) fn merge(
    words: Vec<OsString>,
    mut cli: Command,
    subcommand: Option<&str>,
) -> Result<Vec<OsString>> {
    // torchrun's flags may be cut short.
    if !words.iter().any(|word| word.as_encoded_bytes().starts_with(b"--c")) {
        return Ok(words);
    }
    // The file may have the arguments that are required.
    let given = cli.clone().ignore_errors(true).get_matches_from(&words);
    cli.build();
    let Some(name) = subcommand else { return insert(words, 0, &cli, &given) };
    let at = words.iter().position(|word| word == name);
    match (at, cli.find_subcommand(name), given.subcommand_matches(name)) {
        (Some(at), Some(command), Some(given)) => insert(words, at + 1, command, given),
        _ => Ok(words),
    }
}

/// Puts the file's flags before those of `command`, which begin at `start`, and its program after
/// them. `given` is what the words have by themselves.
fn insert(
    mut words: Vec<OsString>,
    start: usize,
    command: &Command,
    given: &ArgMatches,
) -> Result<Vec<OsString>> {
    let Some(path) = given.get_one::<PathBuf>(CONFIG) else { return Ok(words) };
    let wrong = |message: String| Failure::usage(format!("{}: {message}", path.display()));
    let is_given =
        |flag: &Arg| given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
    let conflict = |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).contains(&b);
    let mut keys = HashMap::new();
    for (key, value) in read(path).map_err(wrong)? {
        if value.is_table() {
            let key = printable(&key);
            return Err(wrong(format!("settings stand under no heading; remove [{key}]")));
        }
        let flag = find(command, &key).map_err(wrong)?;
        if let Some(other) = keys.insert(flag.get_id(), key.clone()) {
            return Err(wrong(format!("\"{other}\" and \"{key}\" are the same setting")));
        }
        let own = words_for(command, flag, value)
            .map_err(|why| wrong(format!("{}: {why}", printable(&key))))?;
        let mut on_line = command.get_arguments().filter(|other| is_given(other));
        if !on_line.any(|other| other == flag || conflict(flag, other) || conflict(other, flag)) {
            if flag.is_positional() {
                // A wrapper's `-- "$@"` leaves one.
                words.pop_if(|last| last == "--");
                words.extend(own);
            } else {
                words.splice(start..start, own);
            }
        }
    }
    Ok(words)
}

fn read(path: &Path) -> std::result::Result<Table, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_LEN + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_LEN {
        return Err("it is over 1 MiB".into());
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text =
        text.ok_or("it is not UTF-8, which TOML must be; save it so, and not as UTF-16 or ANSI")?;
    text.parse().map_err(|error: toml::de::Error| {
        let lines = Vec::from_iter(error.to_string().lines().map(printable));
        format!("{}\nWrite each setting as in: nodes = \"2:4\"", lines.join("\n"))
    })
}

/// The flag that has `key` as one of its names, with `-` or `_`.
fn find<'a>(command: &'a Command, key: &str) -> std::result::Result<&'a Arg, String> {
    let names_of = |flag: &'a Arg| {
        let positional = flag.is_positional().then(|| flag.get_id().as_str());
        let long = flag
            .get_long()
            .or(positional)
            .into_iter()
            .chain(flag.get_all_aliases().unwrap_or_default());
        long.map(str::to_owned)
            .chain(flag.get_short().map(String::from))
            .map(move |name| (name, flag))
    };
    let flags =
        command.get_arguments().filter(|flag| ![CONFIG, "help"].contains(&flag.get_id().as_str()));
    let (all, wanted) = (Vec::from_iter(flags.flat_map(names_of)), key.replace('_', "-"));
    let likeness = |name: &str| {
        let typed = wanted.to_lowercase();
        // The first favours a common start, and the second a common word, as in `max-restarts`.
        strsim::jaro_winkler(name, &typed) + strsim::normalized_levenshtein(name, &typed)
    };
    match all.iter().max_by(|(a, _), (b, _)| likeness(a).total_cmp(&likeness(b))) {
        Some((name, flag)) if *name == wanted => Ok(flag),
        Some((name, _)) => {
            Err(format!("there is no setting \"{}\"; the nearest is \"{name}\"", printable(key)))
        }
        None => Err("there are no settings".into()),
    }
}

fn words_for(
    command: &Command,
    flag: &Arg,
    value: Value,
) -> std::result::Result<Vec<OsString>, String> {
    let (name, is_list) =
        (flag.get_long().unwrap_or_default(), matches!(flag.get_action(), ArgAction::Append));
    let texts = match value {
        Value::Boolean(is_set) if !flag.get_action().takes_values() => {
            return Ok(is_set.then(|| format!("--{name}").into()).into_iter().collect());
        }
        _ if !flag.get_action().takes_values() => {
            return Err("write true or false, with no quotes".into());
        }
        Value::Array(items) if is_list => items
            .into_iter()
            .map(|item| text_of(flag, item))
            .collect::<std::result::Result<_, _>>()?,
        _ if flag.is_positional() => {
            return Err("write a list of words, as in [\"python\", \"train.py\"]".into());
        }
        one => vec![text_of(flag, one)?],
    };
    if flag.is_positional() {
        return Ok(["--".into()].into_iter().chain(texts.into_iter().map(Into::into)).collect());
    }
    let words = Vec::from_iter(texts.iter().map(|text| OsString::from(format!("--{name}={text}"))));
    // Later, the error would not say that the value is from the file.
    match command.clone().no_binary_name(true).try_get_matches_from(&words) {
        Err(error)
            if matches!(error.kind(), ErrorKind::ValueValidation | ErrorKind::InvalidValue) =>
        {
            let text = error.to_string();
            Err(printable(text.lines().next().unwrap_or_default().trim_start_matches("error: ")))
        }
        _ => Ok(words),
    }
}

fn text_of(flag: &Arg, value: Value) -> std::result::Result<String, String> {
    let is_time = flag.get_value_parser().type_id() == TypeId::of::<Duration>();
    match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) if is_time => Ok(number.to_string()),
        // As a name or an argument, 1.10 is not 1.1.
        Value::Float(_) => {
            Err("write a number with a point in quotes, which keep its digits".into())
        }
        other => {
            Err(format!("write a number, or text in quotes, and not this {}", other.type_str()))
        }
    }
}
