//! Turns the caller's values into frames and back.

use musterpoint_util::Printable;
use postcard::de_flavors::{Flavor, Slice};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Cause, Error};

/// A quarter of the stack of a tokio worker, or of any thread that Rust starts.
const MAX_STACK: usize = 512 << 10;
/// serde's messages quote the peer, at any length.
const MAX_PROBLEM_LEN: usize = 256;

/// Public only for the `calls` crate, which puts a header before each message.
#[derive(Debug, Clone, Copy)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Encoding {
    Postcard,
    Json,
}

impl Encoding {
    pub(crate) fn encode(self, message: &impl Serialize) -> Result<Vec<u8>, Error> {
        self.append(message, Vec::new())
    }

    /// Gives `frame` with the message at its end.
    pub fn append(self, message: &impl Serialize, mut frame: Vec<u8>) -> Result<Vec<u8>, Error> {
        match self {
            Self::Postcard => {
                postcard::to_extend(message, frame).map_err(|error| error.to_string())
            }
            Self::Json => serde_json::to_writer(&mut frame, message)
                .map(|()| frame)
                .map_err(|e| e.to_string()),
        }
        .map_err(|problem| Error::new(Cause::Encode { encoding: self.name(), problem }))
    }

    /// The message must fill the frame.
    pub fn decode<T: DeserializeOwned>(self, frame: &[u8]) -> Result<T, Error> {
        match self {
            Self::Postcard => decode_postcard(frame),
            Self::Json => serde_json::from_slice(frame).map_err(|error| error.to_string()),
        }
        .map_err(|problem| {
            let shown = &problem[..problem.floor_char_boundary(MAX_PROBLEM_LEN)];
            let ellipsis = if shown.len() < problem.len() { "…" } else { "" };
            let problem = format!("{}{ellipsis}", Printable(shown.as_bytes()));
            Error::new(Cause::Decode { len: frame.len(), encoding: self.name(), problem })
        })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Postcard => "postcard",
            Self::Json => "JSON",
        }
    }
}

fn decode_postcard<T: DeserializeOwned>(frame: &[u8]) -> Result<T, String> {
    let input = StackGuard { input: Slice::new(frame), base: stack_position(), is_too_deep: false };
    let mut deserializer = postcard::Deserializer::from_flavor(input);
    let decoded = T::deserialize(&mut deserializer);
    match (decoded, deserializer.finalize().map_err(|error| error.to_string())?) {
        (_, None) => Err("it is nested too deeply".into()),
        (Err(error), _) => Err(error.to_string()),
        (Ok(message), Some([])) => Ok(message),
        // postcard does not describe itself, so this is often the only sign of another type.
        (Ok(_), Some(rest)) => Err(format!("{} bytes are left over", rest.len())),
    }
}

/// Ends the input once decoding has used [`MAX_STACK`].
///
/// postcard has no limit on nesting, so a few kilobytes of a recursive type would overflow the
/// stack. Each level begins with a tag or a length, which is read through [`Flavor::pop`].
struct StackGuard<'de> {
    input: Slice<'de>,
    base: usize,
    is_too_deep: bool,
}

impl<'de> Flavor<'de> for StackGuard<'de> {
    /// `None` if it was too deep.
    type Remainder = Option<&'de [u8]>;
    type Source = &'de [u8];

    #[inline]
    fn pop(&mut self) -> postcard::Result<u8> {
        if self.base.abs_diff(stack_position()) > MAX_STACK {
            self.is_too_deep = true;
            return Err(postcard::Error::DeserializeUnexpectedEnd);
        }
        self.input.pop()
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.input.size_hint()
    }

    #[inline]
    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'de [u8]> {
        self.input.try_take_n(count)
    }

    fn finalize(self) -> postcard::Result<Self::Remainder> {
        self.input.finalize().map(|rest| (!self.is_too_deep).then_some(rest))
    }
}

#[inline]
fn stack_position() -> usize {
    let marker = 0_u8;
    (&raw const marker).addr()
}
