use crate::error::{Cause, Error, hint};

/// How a frame's length is written before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prefix {
    /// Signed 32-bit little-endian, as in TVM's `SendBytes` and `RecvBytes`.
    #[default]
    I32Le,
    /// Unsigned 32-bit big-endian, the default of tokio-util's `LengthDelimitedCodec`.
    U32Be,
    /// Unsigned 64-bit little-endian, as in TVM's RPC packets.
    U64Le,
}

/// A prefix and a size limit: all that is needed to read or write a length.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Format {
    pub(crate) prefix: Prefix,
    pub(crate) max_frame_len: usize,
}

impl Default for Format {
    fn default() -> Self {
        Self { prefix: Prefix::default(), max_frame_len: 64 << 20 }
    }
}

impl Format {
    #[inline]
    pub(crate) fn prefix_len(self) -> usize {
        match self.prefix {
            Prefix::I32Le | Prefix::U32Be => 4,
            Prefix::U64Le => 8,
        }
    }

    /// The configured limit, or what the prefix and the address space can hold if that is less.
    #[inline]
    fn limit(self) -> usize {
        let widest = match self.prefix {
            Prefix::I32Le => i32::MAX as usize,
            Prefix::U32Be => u32::MAX as usize,
            Prefix::U64Le => usize::MAX,
        };
        self.max_frame_len.min(widest).min(isize::MAX as usize - 16)
    }

    #[inline]
    pub(crate) fn check(self, len: usize) -> Result<(), Error> {
        let limit = self.limit();
        if len > limit { Err(Error::new(Cause::TooLong { len, limit })) } else { Ok(()) }
    }

    /// Appends the prefix for a length that has passed [`Self::check`].
    #[inline]
    pub(crate) fn encode(self, len: usize, out: &mut Vec<u8>) {
        match self.prefix {
            Prefix::I32Le => out.extend_from_slice(&(len as i32).to_le_bytes()),
            Prefix::U32Be => out.extend_from_slice(&(len as u32).to_be_bytes()),
            Prefix::U64Le => out.extend_from_slice(&(len as u64).to_le_bytes()),
        }
    }

    /// The length announced at the start of `input`, once the whole prefix is there.
    #[inline]
    pub(crate) fn decode(self, input: &[u8]) -> Result<Option<usize>, Error> {
        let announced = match self.prefix {
            Prefix::I32Le => input.first_chunk().map(|&raw| i128::from(i32::from_le_bytes(raw))),
            Prefix::U32Be => input.first_chunk().map(|&raw| u32::from_be_bytes(raw).into()),
            Prefix::U64Le => input.first_chunk().map(|&raw| u64::from_le_bytes(raw).into()),
        };
        let Some(len) = announced else { return Ok(None) };
        let limit = self.limit();
        match usize::try_from(len) {
            Ok(len) if len <= limit => Ok(Some(len)),
            _ => Err(Error::new(Cause::InvalidLength { len, limit, hint: hint(input) })),
        }
    }
}
