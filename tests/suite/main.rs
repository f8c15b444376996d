//! Tests of the public API and the programs, over real sockets on loopback.

// Some tests need Linux, and their helpers go unused elsewhere.
#![cfg_attr(not(target_os = "linux"), allow(unused))]

mod accepting;
mod addresses;
mod backends;
#[cfg(target_os = "linux")]
mod blame;
mod calls;
mod command;
mod configuration;
mod connecting;
mod endpoint_lists;
mod errors;
mod etcd;
mod examples;
#[cfg(target_os = "linux")]
mod floods;
mod framing;
#[cfg(target_os = "linux")]
mod group_processes;
mod groups;
mod handshake;
mod jobs;
mod kit;
#[cfg(target_os = "linux")]
mod lacking_options;
#[cfg(target_os = "linux")]
mod launching;
#[cfg(target_os = "linux")]
mod launching_nodes;
#[cfg(target_os = "linux")]
mod launching_output;
#[cfg(target_os = "linux")]
mod launching_signals;
mod links;
#[cfg(target_os = "linux")]
mod lost_coordinators;
mod observing;
#[cfg(target_os = "linux")]
mod operating;
#[cfg(target_os = "linux")]
mod page;
mod panics;
mod pausing;
mod placement;
mod process;
mod proxies;
mod raw;
mod reconnecting;
mod registry;
#[cfg(target_os = "linux")]
mod registry_commands;
mod registry_store;
mod renewing;
mod send;
#[cfg(target_os = "linux")]
mod separate_jobs;
mod service_tls;
mod serving;
mod shutting_down;
mod sockets;
#[cfg(target_os = "linux")]
mod stopped_processes;
mod store_client;
mod store_limits;
mod store_semantics;
mod support;
mod tls;
#[cfg(unix)]
mod token;
#[cfg(target_os = "linux")]
mod torchrun;
mod typed_frames;
#[cfg(target_os = "linux")]
mod unattended;
#[cfg(unix)]
mod unix_sockets;
mod watching;
