//! A group member that does the steps on its command line, and prints a line after each.

use std::time::Duration;

use futures::future::try_join_all;
use musterpoint::rendezvous::Group;

#[derive(clap::Args)]
pub(crate) struct Args {
    store: String,
    /// Taken from the launcher if it is left out
    #[arg(long)]
    size: Option<usize>,
    #[arg(long)]
    rank: Option<usize>,
    #[arg(long)]
    host: bool,
    #[arg(long, default_value_t = 60.0)]
    timeout: f64,
    #[arg(long, default_value_t = 30)]
    silence: u64,
    steps: Vec<Step>,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Step {
    Barrier,
    /// Gathers 2 MiB from each member, which is more than a receive buffer holds
    Gather,
    Mesh,
    /// Blocks the whole runtime until a line comes on stdin
    Block,
    Watch,
    Leave,
}

pub(crate) async fn member(args: Args) -> crate::Result {
    let mut builder = match args.size {
        Some(size) => Group::builder("job", size),
        None => Group::builder_from_env("job")?,
    };
    if let Some(rank) = args.rank {
        builder = builder.rank(rank);
    }
    builder = builder
        .timeout(Duration::from_secs_f64(args.timeout))
        .silence_timeout(Duration::from_secs(args.silence));
    let mut group = if args.host {
        builder.host(&args.store).await?
    } else {
        builder.join(&args.store).await?
    };
    let rank = group.rank();
    println!("joined {rank} of {}", group.size());

    for step in args.steps {
        match step {
            Step::Barrier => group.barrier().await?,
            Step::Gather => {
                let gathered = group.all_gather(vec![rank as u8; 2 << 20]).await?;
                assert!(
                    gathered
                        .iter()
                        .enumerate()
                        .all(|(rank, value)| value == vec![rank as u8; 2 << 20])
                );
            }
            Step::Mesh => {
                let mut mesh = group.mesh().await?;
                let greetings = mesh.iter_mut().map(async |(&peer, link)| {
                    link.send_bytes([rank as u8]).await?;
                    link.recv_bytes()
                        .await
                        .map(|heard| assert_eq!(heard.unwrap(), [peer as u8][..]))
                });
                assert_eq!(try_join_all(greetings).await?.len(), group.size() - 1);
            }
            Step::Block => _ = std::io::stdin().read_line(&mut String::new())?,
            Step::Watch => return Err(group.failed().await.into()),
            Step::Leave => return Ok(group.leave().await?),
        }
        println!("{step:?}");
    }
    Ok(())
}
