use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::time::{Duration, Instant};

use clap::builder::{OsStringValueParser, TypedValueParser};
use futures::{StreamExt, TryStreamExt, stream};
use musterpoint_util::Printable;

use crate::failure::{Failure, Result};
use crate::options::{StoreOptions, duration, number};
use crate::print;

/// No request can hold more, so there is no point in reading on.
const MAX_STDIN: usize = 64 << 20;
const CONCURRENT_DELETES: usize = 256;

/// Read and write keys, in our store or PyTorch's
#[derive(clap::Args)]
#[command(after_help = "\
Keys and values are bytes. On a terminal, control characters are shown escaped.

Examples:
  musterpoint kv set leader node-3
  musterpoint kv set weights < weights.bin
  musterpoint kv get weights --timeout 5m > weights.bin
  musterpoint kv delete --prefix job-7/")]
pub(crate) struct Args {
    #[command(subcommand)]
    operation: Operation,
    /// How long to wait, for the store and for keys together
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    timeout: Duration,
}

#[derive(clap::Subcommand)]
enum Operation {
    /// Wait for a key and print its value, with nothing added
    Get { key: OsString },
    /// Store a value
    Set {
        key: OsString,
        /// Read from stdin if it is left out or is `-`
        #[arg(allow_negative_numbers = true)]
        value: Option<OsString>,
    },
    /// Add to a counter and print the total
    Add {
        key: OsString,
        #[arg(default_value_t = 1, allow_negative_numbers = true, value_parser = number::<i64>)]
        amount: i64,
    },
    /// Wait for keys, or name those that are absent
    Wait {
        #[arg(required = true)]
        keys: Vec<OsString>,
    },
    /// Delete keys and print how many there were
    Delete {
        #[arg(required_unless_present_any = ["prefix", "all"], conflicts_with_all = ["prefix", "all"])]
        keys: Vec<OsString>,
        /// Delete every key that starts with this
        #[arg(long, value_parser = OsStringValueParser::new().try_map(some_keys))]
        prefix: Option<OsString>,
        /// Delete every key
        #[arg(long, conflicts_with = "prefix")]
        all: bool,
    },
    /// Print the keys in order, one on each line
    List {
        /// Only the keys that start with this
        #[arg(long)]
        prefix: Option<OsString>,
        /// End each key with a zero byte instead of a newline
        #[arg(long, short = '0')]
        null: bool,
    },
}

pub(crate) async fn kv(args: Args, options: StoreOptions) -> Result {
    let (builder, endpoint) = (options.client(args.timeout)?, options.endpoint()?);
    // First, so that a slow pipe does not use up the timeout.
    let value = match &args.operation {
        Operation::Set { value: Some(value), .. } if value != "-" => bytes(value).to_vec(),
        Operation::Set { .. } => read_stdin()?,
        _ => Vec::new(),
    };
    let started = Instant::now();
    let store = builder.connect(endpoint).await?;
    // A store that came up at the last moment still gets time to answer.
    let left = args.timeout.saturating_sub(started.elapsed()).max(Duration::from_millis(50));
    let store = store.with_timeout(left);

    match args.operation {
        Operation::Get { key } => {
            let value = store.get(bytes(&key)).await?;
            if io::stdout().is_terminal() {
                print(format!("{}\n", Printable(&value)))
            } else {
                print(value)
            }
        }
        Operation::Set { key, .. } => Ok(store.set(bytes(&key), value).await?),
        Operation::Add { key, amount } => {
            print(format!("{}\n", store.add(bytes(&key), amount).await?))
        }
        Operation::Wait { keys } => Ok(store.wait(keys.iter().map(bytes)).await?),
        Operation::Delete { keys, prefix, all } => {
            let keys = match prefix.or(all.then(OsString::new)) {
                Some(prefix) => store.list_keys_with_prefix(bytes(&prefix)).await?,
                None => keys.into_iter().map(|key| key.into_encoded_bytes().into()).collect(),
            };
            let deletions =
                stream::iter(keys).map(|key| store.delete(key)).buffered(CONCURRENT_DELETES);
            let found: Vec<bool> = deletions.try_collect().await?;
            print(format!("{}\n", found.into_iter().filter(|&found| found).count()))
        }
        Operation::List { prefix, null } => {
            let (mut listing, is_terminal) = (Vec::new(), io::stdout().is_terminal());
            for key in store.list_keys_with_prefix(bytes(&prefix.unwrap_or_default())).await? {
                listing.extend(if is_terminal { Printable(&key).to_string().into() } else { key });
                listing.push(if null { 0 } else { b'\n' });
            }
            print(listing)
        }
    }
}

fn some_keys(prefix: OsString) -> std::result::Result<OsString, &'static str> {
    match prefix.is_empty() {
        true => Err("it is empty; is a shell variable unset? To delete every key, give --all"),
        false => Ok(prefix),
    }
}

fn bytes(argument: &OsString) -> &[u8] {
    argument.as_encoded_bytes()
}

fn read_stdin() -> Result<Vec<u8>> {
    let mut value = Vec::new();
    if io::stdin().take(MAX_STDIN as u64 + 1).read_to_end(&mut value)? > MAX_STDIN {
        return Err(Failure::Failed(format!("stdin is over the limit of {MAX_STDIN} bytes")));
    }
    Ok(value)
}
