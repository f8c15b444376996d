//! Reads text as C's `strtoll` does, since PyTorch's ADD uses that.

/// The integer at the start of a text that may come in pieces.
#[derive(Debug, Clone, Copy, Default)]
pub(super) enum LeadingInteger {
    /// Only white space so far.
    #[default]
    Blank,
    Sign(i64),
    Digits {
        sign: i64,
        value: i64,
    },
    /// No further text can change the result.
    Settled(Option<i64>),
}

impl LeadingInteger {
    /// Takes `text` in, and gives how many of its bytes had to be looked at.
    pub(super) fn scan(&mut self, text: &[u8]) -> usize {
        for (scanned, &byte) in text.iter().enumerate() {
            let digit = i64::from(byte) - i64::from(b'0');
            *self = match (*self, byte) {
                (Self::Settled(_), _) => return scanned,
                (Self::Blank, b' ' | b'\t'..=b'\r') => continue,
                (Self::Blank, b'+') => Self::Sign(1),
                (Self::Blank, b'-') => Self::Sign(-1),
                (Self::Blank, b'0'..=b'9') => Self::Digits { sign: 1, value: digit },
                (Self::Sign(sign), b'0'..=b'9') => Self::Digits { sign, value: sign * digit },
                (Self::Digits { sign, value }, b'0'..=b'9') => {
                    let value = value.checked_mul(10).and_then(|v| v.checked_add(sign * digit));
                    value.map_or(Self::Settled(None), |value| Self::Digits { sign, value })
                }
                _ => Self::Settled(self.value()),
            };
        }
        text.len()
    }

    /// The integer, if the text were to end here.
    pub(super) fn value(self) -> Option<i64> {
        match self {
            Self::Blank | Self::Sign(_) => None,
            Self::Digits { value, .. } => Some(value),
            Self::Settled(value) => value,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_split_reads_as_strtoll_does() {
        for (text, expected) in [
            (" \t\r\n+12abc", Some(12)),
            ("-0070 1", Some(-70)),
            ("-9223372036854775808", Some(i64::MIN)),
            ("9223372036854775807", Some(i64::MAX)),
            ("9223372036854775808", None),
            ("- 1", None),
            ("+", None),
            ("  ", None),
            ("x1", None),
        ] {
            for cut in 0..=text.len() {
                let mut integer = LeadingInteger::default();
                integer.scan(&text.as_bytes()[..cut]);
                integer.scan(&text.as_bytes()[cut..]);
                assert_eq!(integer.value(), expected, "{text:?} cut at {cut}");
            }
        }
        assert_eq!(LeadingInteger::default().scan(b"  1x and so on"), 4);
    }
}
