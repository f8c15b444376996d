//! A member's side of a group: what it sends, what the replies mean, and when it gives up.

mod assembler;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::assembler::Assembler;
use super::Gathered;
use super::message::{Assignment, Attendance, Collective, Failure, GroupCall, GroupNotice, Join};
use crate::job::message::{RoundCall, RoundNotice};
use crate::wire::{GRACE, Limits, MAX_TEXT_LEN, ProtocolViolation, decode};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// Fits the receive buffer that any system gives a new socket.
///
/// A larger write would fill the buffer of a store that is merely paused, and the kernel takes a
/// buffer that stays full for a dead host.
const PART_LEN: usize = 48 << 10;
/// The most that a GROUP request adds to a contribution.
const MAX_OVERHEAD: usize = 32;

/// What a [`Member`] has to tell its driver.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MemberEvent {
    /// The join or the collective is complete.
    Completed(Gathered),
    /// Who has arrived so far.
    Progress(Attendance),
    /// The answer to [`Member::ask_if_open`]: no member had completed the collective by then.
    StillOpen,
    /// For the job whose round this group is.
    Round(RoundNotice),
    /// The group is over.
    Failed(Failure),
    /// The deadline and the grace have passed without a word from the store.
    NoAnswer,
    /// The store has acknowledged [`Member::leave`].
    Left,
}

/// One member, from its join on.
#[derive(Debug)]
pub struct Member {
    limits: Limits,
    size: usize,
    reports_progress: bool,
    assignment: Option<Assignment>,
    pending: Option<Pending>,
    assembler: Assembler,
    /// Set between a piece's announcement and its bytes, to whether it is the last.
    announced: Option<bool>,
    /// A failure that waits behind the result being fetched, since that result is still good.
    late_failure: Option<Failure>,
    /// Questions about the attendance whose answers have yet to come. They come in order.
    questions: usize,
    requests: VecDeque<Vec<u8>>,
    events: VecDeque<MemberEvent>,
}

/// The join or collective that the member is waiting in.
#[derive(Debug)]
struct Pending {
    deadline: Instant,
    has_given_up: bool,
    next_question: Option<Instant>,
    /// The collective and the rest of its value, while that goes out in parts.
    upload: Option<(Collective, Bytes)>,
    /// How many answers are due, up to the one for [`Member::ask_if_open`].
    answers_until_open: Option<usize>,
}

impl Member {
    /// Begins to join. With `reports_progress`, every wait yields [`MemberEvent::Progress`].
    pub fn join(
        limits: Limits,
        join: Join<'_>,
        reports_progress: bool,
        deadline: Instant,
        now: Instant,
    ) -> Result<Self, ProtocolViolation> {
        let (size, request) = (join.size, GroupCall::Join(join).to_request());
        limits.check(&request)?;
        let mut member = Self {
            limits,
            size,
            reports_progress,
            assignment: None,
            pending: None,
            assembler: Assembler::default(),
            announced: None,
            late_failure: None,
            questions: 0,
            requests: [request].into(),
            events: VecDeque::new(),
        };
        member.begin(deadline, now);
        Ok(member)
    }

    /// This member's assignment, once the group has formed.
    pub fn assignment(&self) -> Option<&Assignment> {
        self.assignment.as_ref()
    }

    /// Arrives at a collective. A value over the store's limit is refused and changes nothing.
    pub fn contribute(
        &mut self,
        collective: Collective,
        value: &[u8],
        deadline: Instant,
        now: Instant,
    ) -> Result<(), ProtocolViolation> {
        let limits = self.limits;
        let is_split = value.len() > PART_LEN && limits.request_len >= PART_LEN + MAX_OVERHEAD;
        if is_split {
            ProtocolViolation::check("contribution", value.len() as u64, limits.request_len)?;
            self.begin(deadline, now).upload = Some((collective, Bytes::copy_from_slice(value)));
            self.send_part()
        } else {
            let request = GroupCall::Contribute(collective, value).to_request();
            limits.check(&request)?;
            self.requests.push_back(request);
            self.begin(deadline, now);
            Ok(())
        }
    }

    /// Asks whether the pending collective is still open. If so, [`MemberEvent::StillOpen`] follows.
    pub fn ask_if_open(&mut self) {
        if let Some(pending) = &mut self.pending {
            pending.answers_until_open = Some(self.questions + 1);
            self.ask_attendance();
        }
    }

    /// Fails the group, and tells the others `reason`, cut to the limit.
    pub fn abort(&mut self, reason: &str) {
        let most = MAX_TEXT_LEN.min(self.limits.request_len.saturating_sub(MAX_OVERHEAD));
        self.send(&GroupCall::Abort(&reason[..reason.floor_char_boundary(most)]));
    }

    /// Sends a call to the job's round that this group is.
    pub fn call_round(&mut self, call: RoundCall) {
        self.send(&GroupCall::Round(call));
    }

    /// Leaves, which fails nobody.
    pub fn leave(&mut self) {
        self.send(&GroupCall::Leave);
    }

    /// Takes one length-prefixed field from the store, without its prefix.
    pub fn handle_input(&mut self, field: Bytes, now: Instant) -> Result<(), ProtocolViolation> {
        if let Some(is_last) = self.announced.take() {
            return self.handle_piece(field, is_last);
        }
        match decode(&field)? {
            GroupNotice::Formed(assignment)
                if self.assignment.is_none() && assignment.rank < self.size =>
            {
                self.assignment = Some(assignment);
            }
            GroupNotice::Piece { is_last }
                if self.assignment.is_some() && self.pending.is_some() =>
            {
                self.announced = Some(is_last);
            }
            GroupNotice::Formed(_) | GroupNotice::Piece { .. } => {
                return Err(ProtocolViolation::GroupMessage);
            }
            GroupNotice::Attendance(attendance)
            | GroupNotice::Failed(Failure::TimedOut(attendance))
                if !attendance.is_valid() =>
            {
                return Err(ProtocolViolation::GroupMessage);
            }
            GroupNotice::Round(notice) => self.events.push_back(MemberEvent::Round(notice)),
            GroupNotice::PartReceived => self.send_part()?,
            GroupNotice::Attendance(attendance) => self.handle_attendance(attendance, now)?,
            GroupNotice::Failed(failure) if self.assembler.has_begun() => {
                self.late_failure = Some(failure);
            }
            GroupNotice::Failed(failure) => self.finish(MemberEvent::Failed(failure)),
            GroupNotice::Left => self.finish(MemberEvent::Left),
        }
        Ok(())
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn next_timeout(&self) -> Option<Instant> {
        let Pending { deadline, next_question, .. } = *self.pending.as_ref()?;
        Some(next_question.map_or(deadline, |at| at.min(deadline)))
    }

    /// Acts on the time. Pass in all input that has arrived first.
    pub fn handle_timeout(&mut self, now: Instant) {
        let Some(pending) = &mut self.pending else { return };
        if now < pending.deadline {
            if pending.next_question.take_if(|at| now >= *at).is_some() {
                self.ask_attendance();
            }
        } else if pending.has_given_up {
            self.finish(MemberEvent::NoAnswer);
        } else {
            // From now, since this process may have been too busy to notice the deadline.
            (pending.deadline, pending.has_given_up) = (now + GRACE, true);
            pending.next_question = None;
            self.send(&GroupCall::GiveUp);
        }
    }

    /// The next request to write.
    pub fn poll_transmit(&mut self) -> Option<Vec<u8>> {
        self.requests.pop_front()
    }

    /// The next thing that has happened.
    pub fn poll_output(&mut self) -> Option<MemberEvent> {
        self.events.pop_front()
    }

    fn begin(&mut self, deadline: Instant, now: Instant) -> &mut Pending {
        self.pending.insert(Pending {
            deadline,
            has_given_up: false,
            next_question: self.reports_progress.then(|| now + PROGRESS_INTERVAL),
            upload: None,
            answers_until_open: None,
        })
    }

    fn finish(&mut self, event: MemberEvent) {
        self.pending = None;
        self.events.push_back(event);
    }

    fn handle_piece(&mut self, piece: Bytes, is_last: bool) -> Result<(), ProtocolViolation> {
        if !is_last {
            self.assembler.add(&piece)?;
            self.send(&GroupCall::More);
            return Ok(());
        }
        let gathered = self.assembler.finish(piece, self.size)?;
        self.finish(MemberEvent::Completed(gathered));
        self.events.extend(self.late_failure.take().map(MemberEvent::Failed));
        Ok(())
    }

    fn handle_attendance(
        &mut self,
        attendance: Attendance,
        now: Instant,
    ) -> Result<(), ProtocolViolation> {
        self.questions = self.questions.checked_sub(1).ok_or(ProtocolViolation::GroupMessage)?;
        // Once the result has come or begun to, the answer is about nothing.
        let is_open = !self.assembler.has_begun();
        let Some(pending) = self.pending.as_mut().filter(|_| is_open) else { return Ok(()) };
        pending.answers_until_open = match pending.answers_until_open {
            Some(1) => {
                self.events.push_back(MemberEvent::StillOpen);
                None
            }
            due => due.map(|due| due - 1),
        };
        if self.reports_progress {
            pending.next_question = (!pending.has_given_up).then(|| now + PROGRESS_INTERVAL);
            self.events.push_back(MemberEvent::Progress(attendance));
        }
        Ok(())
    }

    fn send_part(&mut self) -> Result<(), ProtocolViolation> {
        let upload = self.pending.as_mut().map(|pending| &mut pending.upload);
        let Some(upload @ Some(_)) = upload else { return Err(ProtocolViolation::GroupMessage) };
        let request = match upload.take_if(|(_, rest)| rest.len() <= PART_LEN) {
            Some((collective, rest)) => Some(GroupCall::Contribute(collective, &rest).to_request()),
            None => upload
                .as_mut()
                .map(|(_, rest)| GroupCall::Part(&rest.split_to(PART_LEN)).to_request()),
        };
        self.requests.extend(request);
        Ok(())
    }

    fn ask_attendance(&mut self) {
        self.questions += 1;
        self.send(&GroupCall::AskAttendance);
    }

    fn send(&mut self, call: &GroupCall<'_>) {
        self.requests.push_back(call.to_request());
    }
}
