//! The times in a load file, as people and spreadsheets write them.

use std::time::Duration;

use jiff::{
    Timestamp,
    civil::{Date, DateTime, Time as Clock},
    tz::Offset,
};

const NAMED_DATES: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y"];
const CLOCKS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%p", "%I:%M%p"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Time {
    FromStart(Duration),
    /// Read with the day first and with the month first. The two differ only for a date such as `01/02/2026`.
    At([Option<Timestamp>; 2]),
}

/// A time without a zone is UTC.
pub fn parse(text: &str) -> Option<Time> {
    let text = text.trim_end_matches("UTC").trim_end_matches("GMT").trim();
    if let Some(offset) = duration(&text.replace(' ', "").to_lowercase()) {
        return Some(Time::FromStart(offset));
    }
    // Dashboards export seconds or milliseconds since 1970. A smaller number has lost its unit.
    let counted = text.parse::<f64>().ok().map(|count| match count {
        1e9..1e10 => Timestamp::from_second(count as i64).ok(),
        1e12..1e13 => Timestamp::from_millisecond(count as i64).ok(),
        _ => None,
    });
    match counted.or_else(|| text.parse().ok().or_else(|| utc(text.parse().ok()?)).map(Some)) {
        Some(time) => Some(Time::At([Some(time?); 2])),
        None => date_and_clock(text),
    }
}

/// `90m`, `1d12h`, or `36:30` for hours and minutes.
fn duration(text: &str) -> Option<Duration> {
    let in_units = match (text.split(':').collect::<Vec<_>>().as_slice(), text.split_once('d')) {
        ([hours, minutes], _) => format!("{}h{}m", hours.parse::<u32>().ok()?, minutes.parse::<u8>().ok()?),
        ([hours, minutes, seconds], _) => {
            format!("{}h{}m{seconds}s", hours.parse::<u32>().ok()?, minutes.parse::<u8>().ok()?)
        }
        (_, Some((days, rest))) => format!("{}h{rest}", days.parse::<f64>().ok()? * 24.0),
        _ => text.replace("min", "m"),
    };
    tenon_api::parse_duration(&in_units).ok()
}

fn utc(time: DateTime) -> Option<Timestamp> {
    Offset::UTC.to_timestamp(time).ok()
}

fn date_and_clock(text: &str) -> Option<Time> {
    let text = text.replace(',', " ");
    let words: Vec<_> = text.split_whitespace().collect();
    let (date, clock) =
        words.split_at(words.iter().position(|word| word.contains(':')).unwrap_or(words.len()));
    let (date, clock) = (date.join(" "), clock.concat());
    let clock = match clock.as_str() {
        "" => Clock::midnight(),
        _ => CLOCKS.iter().find_map(|format| Clock::strptime(format, &clock).ok())?,
    };
    // `%Y` would take `26` for the year 26.
    let read = |format: &str| {
        let formats = [format.to_owned(), format.replace("%Y", "%y")];
        let day = formats
            .iter()
            .take(if format.ends_with("%Y") { 2 } else { 1 })
            .find_map(|it| Date::strptime(it, &date).ok().filter(|day| day.year() > 1900))?;
        utc(day.to_datetime(clock))
    };
    let either = |formats: [&str; 2]| formats.into_iter().find_map(read);
    let readings = match NAMED_DATES.into_iter().find_map(read) {
        Some(time) => [Some(time); 2],
        None => [either(["%d/%m/%Y", "%d-%m-%Y"]), either(["%m/%d/%Y", "%m-%d-%Y"])],
    };
    (readings != [None; 2]).then_some(Time::At(readings))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_time_gives_the_same_one() {
        let expected = Some(Time::At(["2026-01-25T14:30:00Z".parse().ok(); 2]));
        for text in [
            "2026-01-25T15:30:00+01:00",
            "2026-01-25 14:30",
            "2026-01-25 14:30:00.000 UTC",
            "2026/01/25 14:30",
            "25.01.2026 14:30",
            "25 Jan 2026 14:30",
            "January 25, 2026 2:30 PM",
            "25-Jan-26 14:30",
            "1769351400",
            "1769351400000",
        ] {
            assert_eq!(parse(text), expected, "{text}");
        }
        for text in ["36h30m", "1d 12h 30m", "2190 min", "36:30", "36:30:00", "36.5H"] {
            assert_eq!(parse(text), Some(Time::FromStart(Duration::from_mins(2190))), "{text}");
        }
        assert!(matches!(parse("1/25/2026 14:30"), Some(Time::At([None, Some(_)]))));
        assert!(matches!(parse("1/2/26 8:00"), Some(Time::At([Some(a), Some(b)])) if a != b));
        for text in ["", "90", "-5m", "soon", "2026-13-01", "1e99d", "31/31/2026"] {
            assert!(
                !matches!(parse(text), Some(Time::At(_))) && (text == "1e99d" || parse(text).is_none()),
                "{text}"
            );
        }
    }
}
