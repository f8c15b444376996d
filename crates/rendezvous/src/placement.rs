pub(crate) mod scheduler;

use self::scheduler::{Scheduler, variable};
use crate::error::{Cause, Context, Error};

/// The place that a launcher has given this process in its job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    rank: usize,
    size: Option<usize>,
}

impl Placement {
    /// Reads the variables of torchrun and `musterpoint run`, Open MPI, MPICH and Intel MPI, Slurm's
    /// `srun`, or a Kubernetes indexed job. Gives `None` if there are none, and in a Slurm batch
    /// script outside `srun`.
    ///
    /// ```
    /// match musterpoint_rendezvous::Placement::from_env()? {
    ///     Some(place) => println!("rank {} of {:?}", place.rank(), place.size()),
    ///     None => println!("not started by a launcher"),
    /// }
    /// # Ok::<(), musterpoint_rendezvous::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the rank or the size is not a whole number.
    pub fn from_env() -> Result<Option<Self>, Error> {
        const OWN_SIZE: &[&str] = &["WORLD_SIZE"];

        // torchrun and `musterpoint run` are what a scheduler starts, so they come first.
        let (rank, sizes) =
            match Scheduler::detect(&variable).filter(|_| variable("RANK").is_none()) {
                None => ("RANK", OWN_SIZE),
                // Its manifest has to set the size.
                Some(scheduler @ Scheduler::Kubernetes) => (scheduler.rank_variable(), OWN_SIZE),
                Some(scheduler) => (scheduler.rank_variable(), scheduler.size_variables()),
            };
        let Some(rank) = number(rank)? else { return Ok(None) };
        let size = sizes.iter().find_map(|name| number(name).transpose());
        Ok(Some(Self { rank, size: size.transpose()? }))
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
    let Some(value) = variable(name) else { return Ok(None) };
    value.parse().map(Some).map_err(|_| {
        let message = format!("{name} is {value:?}, and must be a whole number from 0 up");
        Context::default().error(Cause::Invalid(message))
    })
}
