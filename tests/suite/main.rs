//! Tests of the public API and the programs, over real sockets on loopback.

mod accepting;
mod addresses;
mod connecting;
mod examples;
mod framing;
mod handshake;
mod process;
mod send;
mod serving;
mod sockets;
mod support;
