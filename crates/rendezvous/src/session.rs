//! A member's conversation with the store.

use std::time::Duration;

use musterpoint_store::member::{Attendance, Call, Gathered, MemberLink, News, Seat};
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::Cause;

/// How long the store gets, after a deadline, to say who is missing.
const GRACE: Duration = Duration::from_millis(500);
const ROLL_CALL_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) type Observer = dyn Fn(&Attendance) + Send + Sync;

#[derive(Debug)]
pub(crate) struct Session {
    pub(crate) link: MemberLink,
    pub(crate) seat: Option<Seat>,
}

impl Session {
    /// Waits for the result of the call that was just sent.
    pub(crate) async fn result(
        &mut self,
        deadline: Instant,
        observer: Option<&Observer>,
    ) -> Result<Gathered, Cause> {
        let roll_call = || observer.map(|_| Instant::now() + ROLL_CALL_INTERVAL);
        let (mut next_roll_call, mut last_moment) = (roll_call(), None);
        loop {
            let alarm =
                last_moment.unwrap_or(next_roll_call.map_or(deadline, |at| at.min(deadline)));
            // The clock is checked first, or a store that never stops talking could outlast it.
            let is_due = Instant::now() >= alarm;
            let news = if is_due { None } else { timeout_at(alarm, self.next()).await.ok() };
            match news.transpose()? {
                Some(News::Result(gathered)) => return Ok(gathered),
                Some(News::Seated(seat)) if self.seat.is_none() => self.seat = Some(seat),
                Some(News::Attendance(attendance)) => {
                    observer.inspect(|observer| observer(&attendance));
                    next_roll_call = roll_call();
                }
                Some(_) => return Err(Cause::OutOfTurn),
                None if last_moment.is_some() => return Err(Cause::NoAnswer),
                None if alarm == deadline => {
                    self.link.send(&Call::GiveUp)?;
                    // From now, since this process may have been too busy to notice the deadline.
                    last_moment = Some(Instant::now() + GRACE);
                }
                None => {
                    self.link.send(&Call::RollCall)?;
                    next_roll_call = None;
                }
            }
        }
    }

    /// Waits between collectives, when the only news can be bad. Cancel safe.
    pub(crate) async fn failure(&mut self) -> Cause {
        loop {
            match self.next().await {
                // The answer to a roll call that the last result overtook.
                Ok(News::Attendance(_)) => {}
                Ok(_) => return Cause::OutOfTurn,
                Err(cause) => return cause,
            }
        }
    }

    /// Tells the others why this member is going, as far as the store can still be told.
    pub(crate) async fn abort(mut self, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(musterpoint_store::member::MAX_TEXT_LEN)];
        if self.link.send(&Call::Abort(reason.into())).is_ok() {
            _ = timeout(GRACE, self.link.flush()).await;
        }
    }

    /// A store that is gone, or a group that has failed meanwhile, is as good as left.
    pub(crate) async fn leave(mut self, deadline: Instant) -> Result<(), Cause> {
        self.link.send(&Call::Leave)?;
        let acknowledged =
            async { while !matches!(self.link.next().await, Ok(News::Left) | Err(_)) {} };
        timeout_at(deadline + GRACE, acknowledged).await.map_err(|_| Cause::NoAnswer)
    }

    async fn next(&mut self) -> Result<News, Cause> {
        match (self.link.next().await, self.seat.as_ref().and_then(|seat| seat.store_host.as_ref()))
        {
            (Ok(News::Failed(failure)), _) => Err(failure.into()),
            (Ok(news), _) => Ok(news),
            (Err(source), Some((rank, process))) => {
                Err(Cause::HostLost { rank: *rank, process: process.clone(), source })
            }
            (Err(error), None) => Err(error.into()),
        }
    }
}
