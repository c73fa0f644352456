//! Wording and ordering shared by events, conditions and command output.

use std::{cmp::Ordering, fmt::Display, time::Duration};

/// Orders names as people do: runs of digits compare as numbers, so `-9` comes before `-23`.
pub fn natural_order(left: &str, right: &str) -> Ordering {
    fn runs(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
        text.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|run| {
            let zeros = run.iter().take_while(|byte| **byte == b'0').count();
            if run[0].is_ascii_digit() { (run.len() - zeros, &run[zeros..]) } else { (usize::MAX, run) }
        })
    }
    // Names share long prefixes, which need no parsing up to the number that they differ in.
    let shared = left.bytes().zip(right.bytes()).take_while(|(a, b)| a == b).count();
    let start =
        left.as_bytes()[..shared].iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |at| at + 1);
    runs(&left.as_bytes()[start..]).cmp(runs(&right.as_bytes()[start..])).then_with(|| left.cmp(right))
}

/// `a, b and 3 more`.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// `1 pod`, `2 pods`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The two largest units of a duration: `45s`, `3m20s`, `2h5m`, `30d`.
pub fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let parts =
        [(seconds / 86_400, 'd'), (seconds / 3600 % 24, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let largest = parts.iter().skip_while(|(amount, _)| *amount == 0).take(2);
    let text: String =
        largest.filter(|(amount, _)| *amount != 0).map(|(n, unit)| format!("{n}{unit}")).collect();
    if text.is_empty() { "0s".to_owned() } else { text }
}

/// Escapes control characters, so that text from outside cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// At most `bytes` bytes of `text`, with an ellipsis if it was cut.
pub fn shorten(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(bytes.saturating_sub('…'.len_utf8()))])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_sort_by_value() {
        let mut names = ["pool-23", "pool-9", "pool-a", "pool-100000000000000000000000", "pool-09", "pool"];
        names.sort_by(|a, b| natural_order(a, b));
        assert_eq!(
            names,
            ["pool", "pool-09", "pool-9", "pool-23", "pool-100000000000000000000000", "pool-a"]
        );
    }

    #[test]
    fn text_is_cut_between_characters_and_made_harmless() {
        assert_eq!(shorten("ééééé", 8), "éé…");
        assert_eq!(printable("a\x1b[2Jé\n"), "a\\u{1b}[2Jé\\n");
        assert_eq!(duration(Duration::from_secs(7505)), "2h5m");
    }
}
