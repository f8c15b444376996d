//! What the kernel has counted in this process's control group.

/// How many processes the OOM killer has ended there, if that can be read.
#[cfg(target_os = "linux")]
pub(crate) fn oom_kills() -> Option<u64> {
    use std::path::Path;

    let groups = procfs::process::Process::myself().ok()?.cgroups().ok()?;
    groups.into_iter().find_map(|group| {
        let (mount, file) = match &group.controllers[..] {
            [] => ("/sys/fs/cgroup", "memory.events"),
            names if names.iter().any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.oom_control")
            }
            _ => return None,
        };
        // A container may see its own group at the mount's root, and a leaf may leave memory to its parent.
        let mut folders = Path::new(group.pathname.trim_start_matches('/')).ancestors();
        let text = folders
            .find_map(|f| std::fs::read_to_string(Path::new(mount).join(f).join(file)).ok())?;
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    })
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn oom_kills() -> Option<u64> {
    None
}
