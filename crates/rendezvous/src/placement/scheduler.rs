//! What Slurm, MPI's launchers and Kubernetes tell a process that they have started.

use std::str::FromStr;

use crate::Endpoint;

/// Slurm's step ids from here up are not `srun`'s. One is that of the shell that `salloc` can open.
const FIRST_RESERVED_STEP: u32 = 0xffff_fff0;
/// Below the ports that Linux picks for outgoing connections.
const PORTS: std::ops::Range<u64> = 20_000..30_000;
/// How the kubelet begins `/etc/hosts` for a pod with `hostNetwork`.
const HOST_NETWORK: &str = "# Kubernetes-managed hosts file (host network)";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheduler {
    OpenMpi,
    /// MPICH and Intel MPI.
    Pmi,
    Srun,
    Kubernetes,
}

impl Scheduler {
    /// They nest, as when `srun` starts MPICH's proxies, and the innermost one is meant.
    pub(super) fn detect(text: &impl Fn(&str) -> Option<String>) -> Option<Self> {
        let has = |name| text(name).is_some();
        // Slurm gives a batch script `SLURM_PROCID=0` too, but only `srun`'s tasks belong to a step.
        let is_task = match has("SLURM_STEP_ID") || has("SLURM_STEPID") {
            true => slurm_step(text).is_some(),
            // With no job id, someone has passed on just the rank and the size, as into a container.
            false => has("SLURM_STEP_NUM_TASKS") || !has("SLURM_JOB_ID"),
        };
        let is_srun = is_task && has("SLURM_PROCID");
        // Slurm sets PMI's variables itself, with a job id beside them.
        let is_pmi = has("PMI_SIZE") && !(is_srun && has("PMI_JOBID"));
        let candidates = [
            (Self::OpenMpi, true),
            (Self::Pmi, is_pmi),
            (Self::Srun, is_srun),
            (Self::Kubernetes, true),
        ];
        let mut applying =
            candidates.into_iter().filter_map(|(one, applies)| applies.then_some(one));
        applying.find(|scheduler| has(scheduler.rank_variable()))
    }

    pub(super) fn rank_variable(self) -> &'static str {
        match self {
            Self::OpenMpi => "OMPI_COMM_WORLD_RANK",
            Self::Pmi => "PMI_RANK",
            Self::Srun => "SLURM_PROCID",
            Self::Kubernetes => "JOB_COMPLETION_INDEX",
        }
    }

    /// The first of these that is set holds the size. Kubernetes sets none.
    pub(super) fn size_variables(self) -> &'static [&'static str] {
        match self {
            Self::OpenMpi => &["OMPI_COMM_WORLD_SIZE"],
            Self::Pmi => &["PMI_SIZE"],
            Self::Srun => &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
            Self::Kubernetes => &[],
        }
    }
}

/// The defaults of a launcher that a scheduler has started.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Scheduled {
    /// A name that only the processes of this start share.
    pub job: Option<String>,
    /// This process's place among them.
    pub rank: Option<usize>,
    /// How many they are.
    pub size: Option<usize>,
    /// A port on the first of their hosts.
    pub coordinator: Option<Endpoint>,
}

impl Scheduled {
    /// Reads this process's environment. `RANK` is not looked at, since a batch script may export
    /// one value of it to every node.
    pub fn from_env() -> Self {
        let scheduled = Self::from_variables(variable);
        // Such a pod has its node's name, which may end like an index by chance.
        let has_nodes_name = Scheduler::detect(&variable) == Some(Scheduler::Kubernetes)
            && std::fs::read_to_string("/etc/hosts")
                .is_ok_and(|hosts| hosts.starts_with(HOST_NETWORK));
        Self { job: scheduled.job.filter(|_| !has_nodes_name), ..scheduled }
    }

    fn from_variables(text: impl Fn(&str) -> Option<String>) -> Self {
        let allocation = number::<u64>(text("SLURM_JOB_ID"));
        // Two steps of one allocation are two jobs, even on the same hosts.
        let in_slurm = |step: Option<u32>, hosts: Option<String>| {
            let Some(id) = allocation else { return Self::default() };
            let offset =
                id.wrapping_add(u64::from(step.unwrap_or(0)) * 101) % (PORTS.end - PORTS.start);
            let host = hosts.or_else(|| text("SLURM_JOB_NODELIST")).map(|hosts| first_host(&hosts));
            Self {
                job: Some(step.map_or(format!("slurm-{id}"), |step| format!("slurm-{id}.{step}"))),
                coordinator: host
                    .and_then(|host| Endpoint::new(&host, (PORTS.start + offset) as u16).ok()),
                ..Self::default()
            }
        };

        let Some(scheduler) = Scheduler::detect(&text) else { return in_slurm(None, None) };
        let (rank, size) = (text(scheduler.rank_variable()), scheduler.size_variables());
        let defaults = match scheduler {
            Scheduler::OpenMpi => {
                let job = text("PMIX_NAMESPACE").map(|name| format!("mpi-{name}"));
                let defaults = in_slurm(None, None);
                Self { job: job.or(defaults.job), ..defaults }
            }
            Scheduler::Pmi => in_slurm(None, None),
            Scheduler::Srun => in_slurm(slurm_step(&text), text("SLURM_STEP_NODELIST")),
            Scheduler::Kubernetes => {
                // An indexed job's pods have its name and their index as their host name.
                let host = text("HOSTNAME").unwrap_or_else(musterpoint_socket::host_name);
                let job = rank.as_ref().and_then(|index| host.strip_suffix(&format!("-{index}")));
                Self { job: job.map(str::to_owned), ..Self::default() }
            }
        };
        Self {
            rank: number(rank),
            size: number(size.iter().find_map(|name| text(name))),
            ..defaults
        }
    }
}

/// The step that `srun` has started this process in.
fn slurm_step(text: &impl Fn(&str) -> Option<String>) -> Option<u32> {
    number(text("SLURM_STEP_ID").or_else(|| text("SLURM_STEPID")))
        .filter(|&id| id < FIRST_RESERVED_STEP)
}

/// A variable without the white space and quotes that `.env` files leave. Empty counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    let value = value.to_string_lossy().trim().trim_matches(['"', '\'']).to_owned();
    (!value.is_empty()).then_some(value)
}

fn number<T: FromStr>(text: Option<String>) -> Option<T> {
    text?.parse().ok()
}

/// The first name in one of Slurm's lists, such as `rack[2-3]-gpu[07,09-12],login1`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((before, ranges)) = rest.split_once('[').filter(|(name, _)| !name.contains(','))
    {
        host.extend([before, ranges.split([',', '-', ']']).next().unwrap_or("")]);
        rest = ranges.split_once(']').map_or("", |(_, after)| after);
    }
    host + rest.split(',').next().unwrap_or("")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> String {
        let find = |name: &str| {
            variables
                .split(' ')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        let Scheduled { job, rank, size, coordinator } = Scheduled::from_variables(find);
        let shown = [
            job,
            rank.map(|r| r.to_string()),
            size.map(|s| s.to_string()),
            coordinator.map(|c| c.to_string()),
        ];
        shown.map(|value| value.unwrap_or("-".into())).join(" ")
    }

    #[test]
    fn the_first_host_of_a_list_is_found() {
        for (list, host) in [
            ("a", "a"),
            ("a-1,b[2-3]", "a-1"),
            ("gpu-[007-012,015],cpu1", "gpu-007"),
            ("rack[2-3]-gpu[07,09].lab,login1", "rack2-gpu07.lab"),
        ] {
            assert_eq!(first_host(list), host);
        }
    }

    #[test]
    fn the_innermost_scheduler_gives_the_defaults() {
        let batch = "SLURM_JOB_ID=31234 SLURM_JOB_NODELIST=n[1-4] SLURM_PROCID=0 RANK=0";
        let step = format!(
            "SLURM_STEP_ID=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[3-4] {batch}"
        );
        assert_eq!(read("RANK=3 WORLD_SIZE=4"), "- - - -");
        assert_eq!(read(batch), "slurm-31234 - - n1:21234");
        assert_eq!(read(&step), "slurm-31234.1 1 2 n3:21335");
        assert_eq!(read(&format!("PMI_RANK=1 PMI_SIZE=2 PMI_JOBID=31234.1 {step}")), read(&step));
        assert_eq!(read(&format!("PMI_RANK=3 PMI_SIZE=4 {step}")), "slurm-31234 3 4 n1:21234");
        assert_eq!(
            read("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=77"),
            "mpi-77 2 3 -"
        );
        assert_eq!(read("JOB_COMPLETION_INDEX=5 HOSTNAME=train-5"), "train 5 - -");
    }
}
