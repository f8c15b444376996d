use std::io;
use std::os::fd::RawFd;

use nix::errno::Errno;
use nix::libc;

/// What Linux knows of the TCP connection that has this descriptor. It changes nothing.
#[allow(unsafe_code, reason = "neither nix nor socket2 wraps TCP_INFO")]
pub fn tcp_info(descriptor: RawFd) -> io::Result<libc::tcp_info> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct holds only integers, so zeros are valid, and the kernel writes at most
    // `len` bytes to it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (level, name, buffer) = (libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast());
        Errno::result(libc::getsockopt(descriptor, level, name, buffer, &mut len))?;
        Ok(info)
    }
}
