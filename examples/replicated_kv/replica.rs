//! One copy of the log. It obeys only the newest primary that it has heard from.

use crate::protocol::{Log, Reply};

#[derive(Default)]
pub(crate) struct Replica {
    highest_fence: u64,
    log: Log,
}

impl Replica {
    pub(crate) fn fence(&mut self, fence: u64) -> Reply {
        if self.obeys(fence) { Reply::Log(self.log.clone()) } else { Reply::Fenced }
    }

    pub(crate) fn append(&mut self, from: usize, new: Log) -> Reply {
        if !self.obeys(new.fence) {
            return Reply::Fenced;
        }
        if self.log.fence == new.fence {
            let known = self.log.writes.len().checked_sub(from);
            self.log.writes.extend(new.writes.into_iter().skip(known.unwrap_or(usize::MAX)));
        } else if from == 0 {
            self.log = new;
        } else {
            // An earlier primary's log gives way only to the whole of this one's.
            return Reply::Has(0);
        }
        Reply::Has(self.log.writes.len())
    }

    fn obeys(&mut self, fence: u64) -> bool {
        self.highest_fence = self.highest_fence.max(fence);
        fence == self.highest_fence
    }
}
