//! Which processes have connected, and when they went.
//!
//! A launcher learns from this which of its workers have never come. And since all of a job's workers
//! are connected to one store, the order in which they go is seen on one clock.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use hashbrown::HashMap;

use super::message::{ClientProcess, host};

/// A script may run a short-lived client in a loop. This is more than the ranks of a large job.
const MAX_DEPARTURES: usize = 1 << 16;

#[derive(Debug, Default)]
pub(crate) struct ClientProcesses {
    is_kept: bool,
    /// Each with its number of open connections.
    by_host: HashMap<IpAddr, HashMap<u32, (ClientProcess, usize)>>,
    departures: VecDeque<(IpAddr, u32)>,
}

impl ClientProcesses {
    pub(crate) fn begin(&mut self) {
        self.is_kept = true;
    }

    #[inline]
    pub(crate) fn note_arrival(&mut self, ip: IpAddr, pid: u32) {
        if self.is_kept {
            let new = (ClientProcess { pid, left_at: None, has_returned: false }, 0);
            let (process, open) =
                self.by_host.entry(host(ip)).or_default().entry(pid).or_insert(new);
            process.has_returned |= process.left_at.take().is_some();
            *open += 1;
        }
    }

    #[inline]
    pub(crate) fn note_close(&mut self, ip: IpAddr, pid: u32, now: Duration) {
        let entry = self.by_host.get_mut(&host(ip)).and_then(|processes| processes.get_mut(&pid));
        let Some((process, open @ 1..)) = entry else { return };
        *open -= 1;
        if *open == 0 {
            process.left_at = Some(now);
            self.departures.push_back((host(ip), pid));
        }
        if self.departures.len() > MAX_DEPARTURES {
            self.forget_oldest();
        }
    }

    pub(crate) fn from(&self, ip: IpAddr) -> Vec<ClientProcess> {
        let processes = self.by_host.get(&host(ip)).into_iter().flat_map(HashMap::values);
        processes.map(|&(process, _)| process).collect()
    }

    fn forget_oldest(&mut self) {
        let Some((ip, pid)) = self.departures.pop_front() else { return };
        let Some(processes) = self.by_host.get_mut(&ip) else { return };
        if processes.get(&pid).is_some_and(|&(_, open)| open == 0) {
            processes.remove(&pid);
        }
        if processes.is_empty() {
            self.by_host.remove(&ip);
        }
    }
}
