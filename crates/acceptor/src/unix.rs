//! Listens on a Unix socket, and replaces a file that an earlier server has left.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use musterpoint_socket::internal::unix_address;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixListener;

/// Our servers hold the folder's lock for microseconds. A longer holder is some other program.
const LOCK_TRIES: u32 = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(5);

pub(crate) async fn listen(
    path: &Path,
    mode: Option<u32>,
    backlog: i32,
) -> io::Result<UnixListener> {
    let (socket, addr) = (open()?, SockAddr::unix(unix_address(path))?);
    let is_file = addr.as_pathname().is_some();
    if !is_file && mode.is_some() {
        let message = "an abstract socket has no mode, and admits every user; give a path";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    let _lock = if is_file { lock_folder(path).await } else { None };
    match socket.bind(&addr) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse && is_file => {
            check_stale(path, &addr)?;
            fs::remove_file(path)?;
            socket.bind(&addr)?;
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(io::Error::new(error.kind(), "its folder does not exist"));
        }
        bound => bound?,
    }
    // Nobody can connect before `listen`, so the mode holds from the first connection.
    if let Some(mode) = mode {
        set_mode(path, mode)?;
    }
    socket.listen(backlog)?;
    UnixListener::from_std(socket.into())
}

/// A file that has the mode is left alone, since one from systemd may be root's.
pub(crate) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    match fs::metadata(path)?.permissions().mode() & 0o7777 == mode {
        true => Ok(()),
        false => fs::set_permissions(path, Permissions::from_mode(mode)),
    }
}

fn open() -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true).map(|()| socket)
}

/// Of two servers that start together, one would otherwise take the other's new socket for stale.
async fn lock_folder(path: &Path) -> Option<File> {
    let folder = File::open(Path::new(".").join(path.parent()?)).ok()?;
    for _ in 0..LOCK_TRIES {
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_PAUSE).await,
            locked => return locked.ok().map(|()| folder),
        }
    }
    None
}

fn check_stale(path: &Path, addr: &SockAddr) -> io::Result<()> {
    let taken = |why: String| Err(io::Error::new(io::ErrorKind::AddrInUse, why));
    if !fs::symlink_metadata(path)?.file_type().is_socket() {
        return taken("the path is taken by something that is no socket".into());
    }
    match open()?.connect(addr) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(()),
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
            taken(format!("a socket is there, and may be in use: {error}"))
        }
        _ => taken("another server is listening there".into()),
    }
}
