use std::fmt::{self, Write};

/// Shows a peer's bytes as one line of text, with whatever a terminal might obey escaped.
#[derive(Debug)]
pub struct Printable<'a>(pub &'a [u8]);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                match c.is_control() || changes_layout(c) {
                    true => write!(f, "{}", c.escape_debug())?,
                    false => f.write_char(c)?,
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

/// The marks that set the direction of text, and the separators of lines and paragraphs.
fn changes_layout(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// At most `len` bytes of `text`, which then ends in an ellipsis.
pub fn cut(text: &str, len: usize) -> String {
    match text.len() > len {
        true => {
            format!("{}…", &text[..text.floor_char_boundary(len.saturating_sub('…'.len_utf8()))])
        }
        false => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_control_and_direction_characters_are_escaped() {
        let shown = |text: &str| Printable(text.as_bytes()).to_string();
        for text in ["ไม่พบไฟล์", "फ़ाइल नहीं मिली", "👩\u{200d}🔬 ⚠\u{fe0f}", "e\u{301}\u{a0}'\"\\"]
        {
            assert_eq!(shown(text), text);
        }
        assert_eq!(
            shown("\0\n\x1b\u{9b}\u{202e}\u{2066}\u{2028}"),
            r"\0\n\u{1b}\u{9b}\u{202e}\u{2066}\u{2028}"
        );
        assert_eq!(Printable(b"a\xff").to_string(), r"a\xff");
    }
}
