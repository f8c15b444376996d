//! Puts a prefix before each line, and keeps two workers from sharing one.

use std::sync::{Arc, Weak};

use super::{Chunk, Route};

/// One destination, such as a terminal, to which all routes write.
#[derive(Default)]
pub(super) struct Console {
    cursor: Cursor,
    /// The route that wrote last.
    owner: Weak<Route>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Cursor {
    #[default]
    OnNewLine,
    AfterReturn,
    InText,
    /// In text that followed a carriage return, as a progress bar's does.
    InRedrawnText,
}

impl Console {
    /// The bytes to write for `chunk`.
    pub(super) fn format(&mut self, chunk: &Chunk, prefix: &str) -> Vec<u8> {
        let (mut text, mut out) = (&chunk.bytes[..], Vec::new());
        if self.owner.as_ptr() != Arc::as_ptr(&chunk.route) {
            // Its line has been ended already, to make room for another's.
            text = text.strip_prefix(b"\n").filter(|_| chunk.continues).unwrap_or(text);
            if text.is_empty() {
                return out;
            }
            // One progress bar may draw over another, as they would on a shared terminal.
            let is_redrawing = self.cursor != Cursor::InText && text.starts_with(b"\r");
            if !is_redrawing {
                self.end_line(&mut out);
            }
            self.owner = Arc::downgrade(&chunk.route);
        }
        let mut pieces = text.split_inclusive(|&byte| byte == b'\n' || byte == b'\r').peekable();
        while let Some(piece) = pieces.next() {
            let needs_prefix = match self.cursor {
                Cursor::OnNewLine => piece != b"\r" || pieces.peek() == Some(&&b"\n"[..]),
                Cursor::AfterReturn => piece != b"\r" && piece != b"\n",
                Cursor::InText | Cursor::InRedrawnText => false,
            };
            if needs_prefix {
                out.extend_from_slice(prefix.as_bytes());
            }
            out.extend_from_slice(piece);
            self.cursor = match (piece.last(), self.cursor) {
                (Some(b'\n'), _) => Cursor::OnNewLine,
                (Some(b'\r'), _) => Cursor::AfterReturn,
                (_, Cursor::OnNewLine | Cursor::InText) => Cursor::InText,
                (_, Cursor::AfterReturn | Cursor::InRedrawnText) => Cursor::InRedrawnText,
            };
        }
        if chunk.is_last {
            self.end_line(&mut out);
        }
        out
    }

    fn end_line(&mut self, out: &mut Vec<u8>) {
        if std::mem::take(&mut self.cursor) != Cursor::OnNewLine {
            out.push(b'\n');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Display, Stream};
    use super::*;

    /// Each step is a rank and what it writes.
    fn shown(steps: &[(usize, &str)]) -> String {
        let routes = [(); 2].map(|()| Arc::new(Route::to_console(Stream::Stdout, Display::Hidden)));
        let (mut console, mut is_open) = (Console::default(), [false; 2]);
        let format = |&(rank, text): &(usize, &str)| {
            let continues = std::mem::replace(&mut is_open[rank], !text.ends_with('\n'));
            let route = Arc::clone(&routes[rank]);
            let chunk = Chunk { route, bytes: text.into(), continues, is_last: text.is_empty() };
            console.format(&chunk, &format!("[{rank}] "))
        };
        String::from_utf8(steps.iter().flat_map(format).collect()).unwrap()
    }

    #[test]
    fn every_line_has_one_prefix_whatever_ends_it() {
        assert_eq!(
            shown(&[(0, "a\n\nb\r\n\r\nc"), (0, "d"), (0, "")]),
            "[0] a\n[0] \n[0] b\r\n[0] \r\n[0] cd\n"
        );
    }

    #[test]
    fn an_open_line_is_ended_for_another_rank() {
        assert_eq!(
            shown(&[(0, "a"), (1, "b\n"), (0, "c"), (1, "d\n"), (0, "\n"), (0, "")]),
            "[0] a\n[1] b\n[0] c\n[1] d\n"
        );
    }

    #[test]
    fn progress_bars_keep_their_prefix_and_their_line() {
        assert_eq!(
            shown(&[(0, "1%\r2%\r"), (0, "3%\r"), (1, "a\n")]),
            "[0] 1%\r[0] 2%\r[0] 3%\r\n[1] a\n"
        );
        assert_eq!(shown(&[(0, "\r1%"), (1, "\r2%"), (0, "\r3%\n")]), "\r[0] 1%\r[1] 2%\r[0] 3%\n");
    }
}
