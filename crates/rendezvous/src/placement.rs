use crate::error::{Cause, Context, Error};

/// The variable for the rank, and those for the size. Launchers nest in this order, as when
/// `srun` starts `torchrun`, and the innermost one is meant.
const LAUNCHERS: [(&str, &[&str]); 4] = [
    ("RANK", &["WORLD_SIZE"]),
    ("OMPI_COMM_WORLD_RANK", &["OMPI_COMM_WORLD_SIZE"]),
    ("SLURM_PROCID", &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]),
    // Kubernetes sets no size, so the manifest has to.
    ("JOB_COMPLETION_INDEX", &["WORLD_SIZE"]),
];

/// The place that a launcher has given this process in its job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    rank: usize,
    size: Option<usize>,
}

impl Placement {
    /// Reads the variables of torchrun and `musterpoint run`, Open MPI, Slurm, or a Kubernetes
    /// indexed job. Gives `None` if there are none.
    pub fn from_env() -> Result<Option<Self>, Error> {
        for (rank, sizes) in LAUNCHERS {
            if let Some(rank) = number(rank)? {
                let size = sizes.iter().find_map(|name| number(name).transpose()).transpose()?;
                return Ok(Some(Self { rank, size }));
            }
        }
        Ok(None)
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The size of the job, if the launcher tells it.
    pub fn size(&self) -> Option<usize> {
        self.size
    }
}

fn number(name: &str) -> Result<Option<usize>, Error> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim().trim_matches(['"', '\'']) {
        "" => Ok(None),
        digits => digits.parse().map(Some).map_err(|_| {
            let message = format!("{name} is {value:?}, and must be a whole number from 0 up");
            Context::default().error(Cause::Invalid(message))
        }),
    }
}
