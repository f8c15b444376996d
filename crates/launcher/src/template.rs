//! The placeholders in torchrun's arguments and line prefixes.

/// Replaces `$name` and `${name}` with their values, and `$$` with `$`. Anything else stays.
pub(crate) fn fill(mut text: &str, values: &[(&str, String)]) -> String {
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut filled = String::new();
    while let Some((before, after)) = text.split_once('$') {
        let (name, rest) = match after.strip_prefix('{') {
            Some(braced) => braced.split_once('}').unwrap_or(("", after)),
            None => after.split_at(after.find(|c| !is_name(c)).unwrap_or(after.len())),
        };
        let replacement;
        (replacement, text) = match values.iter().find(|(known, _)| *known == name) {
            Some((_, value)) => (value.as_str(), rest),
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        filled.extend([before, replacement]);
    }
    filled + text
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_known_names_and_doubled_signs_are_replaced() {
        for (text, filled) in [
            ("$rank ${rank}x $rank-", "3 3x 3-"),
            ("$$rank $$$rank", "$rank $3"),
            ("$ranks ${other} ${rank $ é$", "$ranks ${other} ${rank $ é$"),
        ] {
            assert_eq!(super::fill(text, &[("rank", "3".into())]), filled);
        }
    }
}
