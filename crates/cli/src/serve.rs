use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use musterpoint::acceptor::Cidr;
use musterpoint::store::internal::bind_reachable;
use musterpoint::store::{Server, ServerBuilder};
use musterpoint::{Acceptor, Endpoint, Security};
use musterpoint_launcher::raise_descriptor_limit;
use musterpoint_launcher::signals::stop_signal;
use tokio::sync::watch;

use crate::failure::{Failure, Result};
use crate::http::HttpOptions;
use crate::inherit::{self, Descriptor};
use crate::options::{allowed, number, size, time_limit};

/// Long enough for a client to reconnect, and shorter than a PyTorch job takes to start.
const IDLE_DELAY: Duration = Duration::from_secs(1);

/// Run a store, for unmodified PyTorch and for the other commands
#[derive(clap::Args)]
#[command(after_help = "\
The first line on stdout is `listening on ADDR`. A socket from systemd is used if there is one.
Without --allow or TLS, it admits this user, root, and whoever has the same `musterpoint token`.

Examples:
  musterpoint serve --listen 127.0.0.1:9000-9010
  musterpoint serve --listen '*:29500'
  musterpoint serve --listen '*:29500' --allow 10.0.0.0/8,fd00::/8,127.0.0.0/8,::1 --reset-when-idle")]
pub(crate) struct Args {
    /// Where to listen; the port may be 0 or a range [default: 127.0.0.1:29500]
    #[arg(long, value_name = "ENDPOINT")]
    listen: Option<Endpoint>,
    /// Listen on this inherited descriptor
    #[arg(long, value_name = "N", conflicts_with = "listen", value_parser = number::<u16>)]
    fd: Option<u16>,
    /// Admit these addresses with no token, and no others, so list loopback too; may be repeated or separated by commas [default: $MUSTERPOINT_ALLOW]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow: Vec<Cidr>,
    /// Forget everything once the last client has been gone for a second
    #[arg(long)]
    reset_when_idle: bool,
    #[command(flatten)]
    http: HttpOptions,
    #[command(flatten)]
    limits: Limits,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct Limits {
    /// The most to store
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size)]
    max_memory: usize,
    /// The most that unfinished requests and unread replies hold together
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size)]
    max_buffered: usize,
    /// The longest key
    #[arg(long, value_name = "SIZE", default_value = "8KiB", value_parser = size)]
    max_key_len: usize,
    /// The longest value in a request
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = size)]
    max_value_len: usize,
    /// The longest request
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = size)]
    max_request_len: usize,
    /// The most keys in one request
    #[arg(long, value_name = "N", default_value_t = 128 << 10, value_parser = number::<usize>)]
    max_request_keys: usize,
    /// How long a new connection may take to identify itself
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = time_limit)]
    greeting_timeout: Duration,
    /// The longest --silence of a lock's holder. No lock is granted for this long after the start; lower it only while none is held
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = time_limit)]
    max_silence: Duration,
}

impl Limits {
    fn builder(&self) -> ServerBuilder {
        Server::builder()
            .max_memory(self.max_memory)
            .max_buffered(self.max_buffered)
            .max_key_len(self.max_key_len)
            .max_value_len(self.max_value_len)
            .max_request_len(self.max_request_len)
            .max_request_keys(self.max_request_keys)
            .greeting_timeout(self.greeting_timeout)
            .max_silence(self.max_silence)
    }
}

impl Args {
    pub(crate) fn inherited_socket(&self) -> Result<Option<Descriptor>> {
        match self.fd {
            Some(1 | 2) => Err(Failure::usage("descriptors 1 and 2 are stdout and stderr")),
            Some(fd) => inherit::by_number(fd.into())
                .map(Some)
                .map_err(|error| Failure::Failed(format!("cannot use descriptor {fd}: {error}"))),
            None if self.listen.is_some() => Ok(None),
            None => inherit::from_systemd(),
        }
    }
}

pub(crate) async fn serve(args: Args, inherited: Option<Descriptor>, security: Security) -> Result {
    raise_descriptor_limit();
    // The signal also ends the start-up, where a name look-up can take a long time.
    let stop = stop_signal()?;
    tokio::select! {
        result = listen_and_serve(args, inherited, security) => result,
        _ = stop => Ok(()),
    }
}

async fn listen_and_serve(args: Args, inherited: Option<Descriptor>, security: Security) -> Result {
    let allowed = allowed(&args.allow)?;
    let acceptor = match (inherited, args.listen) {
        (Some(socket), _) => Acceptor::builder().adopt(socket, None)?,
        (None, Some(endpoint)) => bind_reachable(endpoint).await?,
        (None, None) => Acceptor::bind("127.0.0.1:29500").await?,
    };

    let mut announcement = format!("listening on {}\n", acceptor.local_addr());
    let http =
        OptionFuture::from(args.http.metrics.as_ref().map(bind_reachable)).await.transpose()?;
    announcement.extend(http.iter().map(|http| format!("metrics on {}\n", http.local_addr())));

    let mut builder = args.limits.builder().security(security.clone());
    if !allowed.is_empty() {
        builder = builder.allow(allowed.clone());
    }
    if args.reset_when_idle {
        builder = builder.reset_when_idle(IDLE_DELAY);
    }
    let store = Arc::new(builder.listen(acceptor));
    // The store is of use even if nobody reads this.
    _ = crate::print(announcement);

    let (_, shown) = watch::channel((&store).into());
    let metrics =
        OptionFuture::from(http.map(|http| args.http.serve(http, (&security, &allowed), shown)));
    tokio::select! {
        error = store.failed() => Err(error.into()),
        Some(result) = metrics => Ok(result?),
        never = crate::allocator::trim_as_data_is_freed(&store) => match never {},
    }
}
