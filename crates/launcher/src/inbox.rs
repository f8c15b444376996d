//! Where workers reach their launcher: a socket for our library, and a pipe for PyTorch's file timers.

mod timers;

use std::ffi::OsString;
use std::future::poll_fn;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};
use std::{env, fs, io};

use futures::future::OptionFuture;
use musterpoint_proto::relay::message::LostPeers;
use musterpoint_proto::wire::decode;
use musterpoint_util::Timer;
use nix::sys::stat::Mode;
use tokio::io::AsyncReadExt;
use tokio::net::UnixDatagram;
use tokio::net::unix::pipe;

pub(crate) use self::timers::Expired;
use self::timers::Timers;
use crate::output::logs::{make_private, temporary};

const TIMERS_SWITCH: &str = "TORCHELASTIC_ENABLE_FILE_TIMER";
const TIMERS_FILE: &str = "TORCHELASTIC_TIMER_FILE";

pub(crate) struct Inbox {
    folder: PathBuf,
    /// With a second handle, which reads without waiting for the runtime to have seen the datagram.
    socket: Option<(UnixDatagram, net::UnixDatagram)>,
    pipe: Option<pipe::Receiver>,
    timers: Timers,
    timer: Timer,
    /// What tells the workers of these.
    pub(crate) variables: Vec<(String, OsString)>,
}

pub(crate) enum Letter {
    LostPeers(LostPeers),
    Expired(Expired),
}

impl Inbox {
    pub(crate) fn open() -> io::Result<Self> {
        let folder = temporary("musterpoint");
        let mut inbox = Self {
            folder,
            socket: None,
            pipe: None,
            timers: Timers::default(),
            timer: Timer::default(),
            variables: Vec::new(),
        };
        let path = inbox.folder.join("socket");
        match make_private(inbox.folder.clone()).and_then(|_| open_socket(&path)) {
            Ok(socket) => {
                inbox.socket = Some(socket);
                inbox.variables.push((LostPeers::VARIABLE.into(), path.into()));
            }
            Err(error) => tracing::debug!(%error, "verdicts will go by what workers print"),
        }
        if env::var_os(TIMERS_SWITCH).is_some_and(|value| value == "1") {
            let given = env::var_os(TIMERS_FILE).filter(|path| !path.is_empty());
            let path = given.map_or(inbox.folder.join("timers"), PathBuf::from);
            inbox.pipe = Some(open_pipe(&path).map_err(|error| {
                io::Error::other(format!("cannot serve file timers at {}: {error}", path.display()))
            })?);
            inbox.variables.push((TIMERS_FILE.into(), path.into()));
        }
        Ok(inbox)
    }

    /// Cancel safe.
    pub(crate) async fn next(&mut self) -> Letter {
        let (mut datagram, mut lines) = ([0; LostPeers::MAX_LEN], [0; 4 << 10]);
        loop {
            if let Some(expired) = self.timers.take_expired(Instant::now()) {
                return Letter::Expired(expired);
            }
            let (deadline, socket) = (self.timers.next_timeout(), self.socket.as_ref());
            tokio::select! {
                // A release that is waiting in the pipe comes before the time that it cancels.
                biased;
                Some(Ok(len @ 1..)) = OptionFuture::from(self.pipe.as_mut().map(|pipe| pipe.read(&mut lines))) => {
                    self.timers.take(&lines[..len], SystemTime::now(), Instant::now());
                }
                Some(Ok(len)) = OptionFuture::from(socket.map(|(socket, _)| socket.recv(&mut datagram))) => {
                    if let Ok(report) = decode(&datagram[..len]) {
                        return Letter::LostPeers(report);
                    }
                }
                () = poll_fn(|cx| self.timer.poll_at(cx, deadline)) => {}
            }
        }
    }

    /// The reports that have come and are unread, up to `most`.
    pub(crate) fn unread(&self, most: usize) -> impl Iterator<Item = LostPeers> {
        let mut datagram = [0; LostPeers::MAX_LEN];
        let next = move || {
            let len = self.socket.as_ref()?.1.recv(&mut datagram).ok()?;
            Some(decode(&datagram[..len]).ok())
        };
        std::iter::from_fn(next).take(most).flatten()
    }

    /// The processes that have set them are gone, and others may get their ids.
    pub(crate) fn forget_timers(&mut self) {
        self.timers = Timers::default();
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.folder);
    }
}

fn open_socket(path: &Path) -> io::Result<(UnixDatagram, net::UnixDatagram)> {
    let socket = net::UnixDatagram::bind(path)?;
    socket.set_nonblocking(true)?;
    Ok((UnixDatagram::from_std(socket.try_clone()?)?, socket))
}

/// It is open for writing too, so that it does not end with each client. One of an earlier launcher
/// is replaced, but no other kind of file is.
fn open_pipe(path: &Path) -> io::Result<pipe::Receiver> {
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_fifo()) {
        fs::remove_file(path)?;
    }
    nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    pipe::Receiver::from_file(fs::File::options().read(true).write(true).open(path)?)
}
