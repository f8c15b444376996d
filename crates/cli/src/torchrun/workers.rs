//! What each worker runs, and how many there are.

use std::ffi::OsString;
use std::num::NonZero;
use std::process::{Command, Stdio};

use super::Flags;
use crate::failure::{Failure, Result};

/// The program and its arguments.
pub(super) fn command(flags: &Flags) -> Result<Vec<OsString>> {
    let interpreter: &[&str] = match (flags.run_path, flags.no_python, flags.module) {
        (false, true, true) => {
            return Err(Failure::usage("--no-python and --module exclude each other"));
        }
        (false, true, false) => return Ok(flags.script.clone()),
        (false, false, true) => &["-u", "-m"],
        _ => &["-u"],
    };
    let options = interpreter.iter().map(Into::into);
    Ok([python()].into_iter().chain(options).chain(flags.script.clone()).collect())
}

/// The meaning of `--nproc-per-node`.
pub(super) fn count(text: &str) -> Result<usize> {
    let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
    let count = match text.trim() {
        "cpu" => cores(),
        "auto" => NonZero::new(devices("accelerator")?).map_or_else(cores, NonZero::get),
        "gpu" => devices("cuda")?,
        // PyTorch has a module for each kind, such as `npu`, that a plug-in may have added.
        kind if !kind.is_empty() && kind.bytes().all(|letter| letter.is_ascii_lowercase()) => {
            devices(kind)?
        }
        number => {
            return number.parse::<NonZero<u16>>().map(|count| count.get().into()).map_err(|_| {
                let expected =
                    "a number from 1 to 65535, cpu, auto, or a kind of device such as gpu";
                Failure::usage(format!("--nproc-per-node is {text:?}, and must be {expected}"))
            });
        }
    };
    match count {
        0 => Err(Failure::Failed(format!(
            "--nproc-per-node is {text}, but PyTorch finds no such device"
        ))),
        _ => Ok(count),
    }
}

/// Only the workers' own PyTorch knows which devices they can use.
fn devices(module: &str) -> Result<usize> {
    // `torch.accelerator` came with PyTorch 2.6.
    let fallback = if module == "accelerator" { "torch.cuda" } else { "None" };
    let script = format!(
        "import torch; kind = getattr(torch, '{module}', {fallback}); \
         print(kind.device_count() if kind and kind.is_available() else 0)"
    );
    let failed = |why: &str| {
        Failure::Failed(format!(
            "--nproc-per-node: cannot count the devices with {:?}: {why}",
            python()
        ))
    };
    let output = Command::new(python()).args(["-c", &script]).stdin(Stdio::null()).output();
    let output = output.map_err(|error| failed(&error.to_string()))?;
    let last_line = |bytes| String::from_utf8_lossy(bytes).lines().last().unwrap_or("").to_owned();
    last_line(&output.stdout).parse().map_err(|_| failed(&last_line(&output.stderr)))
}

fn python() -> OsString {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let is_there =
        |name: &&str| std::env::split_paths(&folders).any(|folder| folder.join(name).is_file());
    let found = || ["python", "python3"].into_iter().find(is_there).unwrap_or("python").into();
    std::env::var_os("PYTHON_EXEC").filter(|path| !path.is_empty()).unwrap_or_else(found)
}
