//! Finds the line of a field.

use serde_saphyr::granit_parser::{Event, Parser};

use super::PathStep;

/// The line, from 1, of the field at `path`, or of its nearest parent that the text spells out.
pub fn line_of(text: &str, path: &[PathStep]) -> usize {
    let mut events = Parser::new_from_str(text)
        .map_while(Result::ok)
        .filter(|(event, _)| event.is_node() || ends_collection(event))
        .map(|(event, span)| (event, span.start.line()));
    let Some((mut node, mut line)) = events.next() else { return 1 };
    for step in path {
        let Some(found) = child(&mut events, &node, step) else { break };
        (node, line) = found;
    }
    line.max(1)
}

type Located<'a> = (Event<'a>, usize);

/// The first event of a child of the collection that `parent` opens. A field has its key's line.
fn child<'a>(
    events: &mut impl Iterator<Item = Located<'a>>,
    parent: &Event,
    step: &PathStep,
) -> Option<Located<'a>> {
    for position in 0.. {
        let (first, line) = events.next().filter(|(event, _)| !ends_collection(event))?;
        match (parent, step) {
            (Event::SequenceStart(..), PathStep::Index(index)) if position == *index => {
                return Some((first, line));
            }
            (Event::SequenceStart(..), PathStep::Index(_)) => skip(events, &first),
            (Event::MappingStart(..), PathStep::Key(key)) => {
                skip(events, &first);
                let (value, _) = events.next()?;
                if first.scalar().is_some_and(|(name, _)| name == key) {
                    return Some((value, line));
                }
                skip(events, &value);
            }
            _ => break,
        }
    }
    None
}

fn skip<'a>(events: &mut impl Iterator<Item = Located<'a>>, first: &Event) {
    let opens =
        |event: &Event| usize::from(matches!(event, Event::SequenceStart(..) | Event::MappingStart(..)));
    let mut depth = opens(first);
    while depth > 0
        && let Some((event, _)) = events.next()
    {
        depth = depth + opens(&event) - usize::from(ends_collection(&event));
    }
}

fn ends_collection(event: &Event) -> bool {
    matches!(event, Event::SequenceEnd | Event::MappingEnd)
}
