//! A worker's arguments and variables.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::Path;
use std::process::Command;
use std::{env, io, thread};

use musterpoint_socket::Endpoint;

use crate::placement::Placement;
use crate::{Launch, Style, template};

pub(crate) const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE";

/// Gives a variable's value from the round, its store and the worker's local rank.
type Value = fn(&Placement, &Endpoint, usize) -> String;

/// The variables that only a round can give.
const VARYING: [(&str, Value); 14] = [
    ("RANK", |own, _, local| (own.ranks().start + local).to_string()),
    ("WORLD_SIZE", |own, _, _| own.layout.size().to_string()),
    ("GROUP_RANK", |own, _, _| own.node.to_string()),
    ("GROUP_WORLD_SIZE", |own, _, _| own.round.size.to_string()),
    ("ROLE_RANK", |own, _, local| (own.role_counts()[0] + local).to_string()),
    ("ROLE_WORLD_SIZE", |own, _, _| own.role_counts()[1].to_string()),
    ("MASTER_ADDR", |_, store, _| store.host()),
    ("MASTER_PORT", |_, store, _| store.port().to_string()),
    ("MUSTERPOINT_STORE", |_, store, _| store.to_string()),
    ("MUSTERPOINT_FREE_PORT", |own, _, _| own.round.free_port.to_string()),
    ("MUSTERPOINT_RUN", |own, _, _| format!("{:016x}", own.round.id.run)),
    ("MUSTERPOINT_ROUND", |own, _, _| own.round.id.number.to_string()),
    ("TORCHELASTIC_RESTART_COUNT", |own, _, _| own.round.restarts.to_string()),
    ("TORCHELASTIC_MAX_RESTARTS", |own, _, _| own.round.max_restarts.to_string()),
];

pub(crate) fn varying_names() -> impl Iterator<Item = &'static str> {
    VARYING.into_iter().map(|(name, _)| name).chain([ERROR_FILE])
}

pub(crate) fn varying(
    (own, store): (&Placement, &Endpoint),
    local_rank: usize,
    error_file: &Path,
) -> Vec<(&'static str, OsString)> {
    let values = VARYING.map(|(name, value)| (name, value(own, store, local_rank).into()));
    values.into_iter().chain([(ERROR_FILE, error_file.into())]).collect()
}

/// The program and its arguments.
pub(crate) fn command_line(launch: &Launch, local_rank: usize) -> Vec<OsString> {
    let mut words = launch.command.clone();
    if let Style::Torchrun { .. } = launch.style {
        let values = [("local_rank", local_rank.to_string())];
        for word in &mut words[1..] {
            *word = word.to_str().map_or(word.clone(), |text| template::fill(text, &values).into());
        }
    }
    words
}

/// Sets the variables that are the same in every round.
pub(crate) fn apply_constant(
    command: &mut Command,
    launch: &Launch,
    local_rank: usize,
) -> io::Result<()> {
    let signals: Vec<_> = launch.stop_signals.iter().map(|signal| signal.as_str()).collect();
    command.envs([
        ("LOCAL_RANK", local_rank.to_string()),
        ("LOCAL_WORLD_SIZE", launch.workers.to_string()),
        ("ROLE_NAME", launch.role.clone()),
        ("TORCHELASTIC_RUN_ID", launch.name.clone()),
        ("TORCHELASTIC_SIGNALS_TO_HANDLE", signals.join(",")),
        ("TORCHELASTIC_USE_AGENT_STORE", "True".into()),
    ]);
    set_default(command, "TORCH_NCCL_ASYNC_ERROR_HANDLING", 1);
    let threads = match launch.style {
        Style::Native { .. } => {
            // Python would otherwise buffer its output, since that is a pipe.
            set_default(command, "PYTHONUNBUFFERED", 1);
            thread::available_parallelism().map_or(1, NonZero::get) / launch.workers
        }
        Style::Torchrun { .. } => 1,
    };
    // Each worker would otherwise start a thread for every core.
    if launch.workers > 1 {
        set_default(command, "OMP_NUM_THREADS", threads.max(1));
    }
    command.envs(launch.variables.iter().cloned());
    match launch.style {
        Style::Torchrun { virtual_local_rank: true, .. } => show_one_device(command, local_rank),
        _ => Ok(()),
    }
}

fn set_default(command: &mut Command, name: &str, value: usize) {
    if env::var_os(name).unwrap_or_default().to_string_lossy().trim().is_empty() {
        command.env(name, value.to_string());
    }
}

fn show_one_device(command: &mut Command, local_rank: usize) -> io::Result<()> {
    const CUDA: &str = "CUDA_VISIBLE_DEVICES";
    const HIP: &str = "HIP_VISIBLE_DEVICES";

    let name = if env::var_os(HIP).is_some_and(|list| !list.is_empty()) { HIP } else { CUDA };
    let device = match env::var(name) {
        Ok(list) => {
            list.split(',').nth(local_rank).map(|id| id.trim().to_owned()).ok_or_else(|| {
                io::Error::other(format!(
                    "{name} is {list:?}, with no device for local rank {local_rank}"
                ))
            })?
        }
        Err(_) => local_rank.to_string(),
    };
    command.envs([("LOCAL_RANK", "0"), (CUDA, &device), (name, &device)]);
    Ok(())
}
