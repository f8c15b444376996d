use std::collections::BTreeMap;
use std::time::Duration;

use musterpoint::rendezvous::{Entry, Registry, View};
use musterpoint_launcher::text::printable;
use serde_json::{Value, json};

use crate::failure::{Failure, Result};
use crate::options::{StoreOptions, duration, name};
use crate::{json_line, print};

/// Print what is registered under a name and who holds its lock, and then each change
#[derive(clap::Args)]
#[command(after_help = "\
It goes on while the store is away. A reader that is slow skips to the newest state.

Examples:
  musterpoint watch db
  musterpoint watch db --json --once | jq -r '.entries[].value'")]
pub(crate) struct Args {
    #[arg(value_parser = name)]
    name: String,
    /// Print the whole set each time, as one line of JSON
    #[arg(long)]
    json: bool,
    /// Print the current set, and exit
    #[arg(long)]
    once: bool,
    /// How long to wait for the store at first
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    timeout: Duration,
}

pub(crate) async fn watch(args: Args, options: StoreOptions) -> Result {
    let registry = options.registry(Registry::builder().timeout(args.timeout))?;
    let (mut watch, mut last) = (registry.watch(&args.name).map_err(Failure::usage)?, None);
    loop {
        let view = watch.next().await?;
        let text =
            if args.json { json_line(&to_json(&view))? } else { changes(last.as_ref(), &view) };
        // On another thread, so that the watch keeps up while the reader does not.
        tokio::task::spawn_blocking(|| print(text)).await??;
        if args.once {
            return Ok(());
        }
        last = Some(view);
    }
}

fn to_json(view: &View) -> Value {
    let describe = |entry: &Entry| {
        let mut fields =
            json!({ "value": entry.value(), "host": entry.host(), "pid": entry.pid() });
        if let Some(fence) = entry.fence() {
            fields["fence"] = fence.into();
        }
        fields
    };
    json!({ "entries": Vec::from_iter(view.entries().iter().map(describe)), "holder": view.holder().map(describe) })
}

/// What has gone, and then what has come.
fn changes(last: Option<&View>, view: &View) -> String {
    let mut counts = BTreeMap::<String, isize>::new();
    for (view, step) in last.map(|last| (last, -1)).into_iter().chain([(view, 1)]) {
        for entry in view.entries().iter().chain(view.holder()) {
            *counts.entry(describe(entry)).or_default() += step;
        }
    }
    if counts.is_empty() {
        return "nothing is registered, and nobody holds the lock\n".into();
    }
    let lines = |sign: char, step: isize| {
        let repeat = |(line, count): (&String, &isize)| {
            format!("{sign} {line}\n").repeat((count * step).try_into().unwrap_or(0))
        };
        counts.iter().map(repeat).collect::<String>()
    };
    lines('-', -1) + &lines('+', 1)
}

fn describe(entry: &Entry) -> String {
    let (value, process) = (entry.value(), format!("host {}, pid {}", entry.host(), entry.pid()));
    printable(&match entry.fence() {
        None => format!("{value} ({process})"),
        Some(fence) if value.is_empty() => format!("holder ({process}, fence {fence})"),
        Some(fence) => format!("holder {value} ({process}, fence {fence})"),
    })
}
