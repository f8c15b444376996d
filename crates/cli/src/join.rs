use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use musterpoint::rendezvous::{ErrorKind, Group, Placement};

use crate::failure::{Failure, Result};
use crate::options::{StoreOptions, duration, name, number};

/// Wait until a whole group has arrived, and print every member's card
#[derive(clap::Args)]
#[command(after_help = "\
Prints {\"rank\":…,\"size\":…,\"cards\":[…]}, or says which ranks are missing.
The rank and the size default to those set by torchrun, Open MPI, MPICH, srun or Kubernetes.

Example:
  musterpoint join job-7 --size 4 --card \"$(hostname):8000\" | jq -r '.cards[0]'")]
pub(crate) struct Args {
    /// The group's name
    #[arg(value_parser = name)]
    group: String,
    /// The number of members
    #[arg(long, value_name = "N", value_parser = number::<usize>)]
    size: Option<usize>,
    /// This member's rank; without one, it is assigned
    #[arg(long, value_name = "R", value_parser = number::<usize>)]
    rank: Option<usize>,
    /// Text for the other members, such as an address
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    card: String,
    /// How long to wait, for the store and the members together
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,
}

#[derive(serde::Serialize)]
struct Joined<'a> {
    rank: usize,
    size: usize,
    cards: Vec<std::borrow::Cow<'a, str>>,
}

pub(crate) async fn join(args: Args, options: StoreOptions) -> Result {
    let (rank, size) = place(&args)?;
    // It draws on stderr, and only if that is a terminal.
    let bar = ProgressBar::new(size as u64)
        .with_style(
            ProgressStyle::with_template("{spinner} [{bar:24}] {pos}/{len} {elapsed} {wide_msg}")?
                .progress_chars("=> "),
        )
        .with_message("waiting for the store")
        .with_finish(indicatif::ProgressFinish::AndClear);

    let mut builder = Group::builder(&args.group, size).card(&args.card).timeout(args.timeout);
    builder = builder.security(options.tls.security()?);
    if let Some(rank) = rank {
        builder = builder.rank(rank);
    }
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
        let bar = bar.clone();
        builder = builder.on_progress(move |attendance| {
            bar.set_position(attendance.present() as u64);
            bar.set_message(attendance.to_string());
        });
    }
    let joined = builder.join(options.endpoint()?).await;
    bar.finish_and_clear();
    let group = joined.map_err(|error| match error.kind() {
        ErrorKind::InvalidInput => Failure::usage(error),
        _ => error.into(),
    })?;

    let cards = group.cards().iter().map(String::from_utf8_lossy).collect();
    let json = crate::json_line(&Joined { rank: group.rank(), size, cards })?;
    // Before the result, so that whoever reads it can use the group's name again.
    group.leave().await?;
    crate::print(json)
}

fn place(args: &Args) -> Result<(Option<usize>, usize)> {
    if let (Some(rank), Some(size)) = (args.rank, args.size) {
        return Ok((Some(rank), size));
    }
    let launched = Placement::from_env().map_err(Failure::usage)?;
    let size = args.size.or(launched.and_then(|place| place.size()));
    let size = size.ok_or_else(|| Failure::usage("give --size, since no launcher has set one"))?;
    // A launcher's rank says nothing about a group of another size.
    let launched = launched.filter(|place| place.size().is_none_or(|launched| launched == size));
    Ok((args.rank.or(launched.map(|place| place.rank())), size))
}
