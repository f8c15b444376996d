//! Decodes what the server sends to a group's member, and puts results together from their pieces.

use std::io;

use bytes::Bytes;

use super::gathered::Gathered;
use super::group::{Attendance, Event, Failure, MAX_GROUP_SIZE, MAX_RESULT_LEN, Seat};
use super::reply::invalid;

/// The data, and the most that its table of lengths can take.
const MAX_ENCODED_LEN: usize = MAX_RESULT_LEN + 16 * MAX_GROUP_SIZE;

#[derive(Debug)]
pub enum News {
    Seated(Seat),
    Result(Gathered),
    Attendance(Attendance),
    Failed(Failure),
    Left,
}

#[derive(Debug)]
pub(crate) enum Step {
    News(News),
    AskForMore,
    ReadOn,
}

#[derive(Debug)]
pub(crate) struct Decoder {
    size: usize,
    /// Set between a piece's announcement and its bytes, to whether it is the last.
    announced: Option<bool>,
    result: Vec<u8>,
    failure: Option<Failure>,
}

impl Decoder {
    pub(crate) fn new(size: usize) -> Self {
        Self { size, announced: None, result: Vec::new(), failure: None }
    }

    /// A failure waits behind a result that is being fetched, since that result is still good.
    pub(crate) fn take_failure(&mut self) -> Option<Failure> {
        self.failure.take_if(|_| self.result.is_empty())
    }

    pub(crate) fn decode(&mut self, field: Bytes) -> io::Result<Step> {
        if let Some(is_last) = self.announced.take() {
            return self.add_piece(field, is_last);
        }
        match postcard::from_bytes(&field).map_err(|_| invalid("a malformed group message"))? {
            Event::Piece { is_last } => self.announced = Some(is_last),
            Event::Failed(failure) => self.failure = Some(failure),
            Event::Seated(seat) if seat.rank < self.size => {
                return Ok(Step::News(News::Seated(seat)));
            }
            Event::Seated(_) => return Err(invalid("a rank outside the group")),
            Event::Attendance(attendance) => return Ok(Step::News(News::Attendance(attendance))),
            Event::Left => return Ok(Step::News(News::Left)),
        }
        Ok(Step::ReadOn)
    }

    fn add_piece(&mut self, mut piece: Bytes, is_last: bool) -> io::Result<Step> {
        if piece.is_empty() || self.result.len() + piece.len() > MAX_ENCODED_LEN {
            return Err(invalid("a result of an impossible size"));
        }
        if !is_last {
            self.result.extend_from_slice(&piece);
            return Ok(Step::AskForMore);
        }
        if !self.result.is_empty() {
            self.result.extend_from_slice(&piece);
            piece = std::mem::take(&mut self.result).into();
        }
        let gathered =
            Gathered::decode(&piece, self.size).ok_or_else(|| invalid("a malformed result"))?;
        Ok(Step::News(News::Result(gathered)))
    }
}
