//! Which version of an image new nodes boot, and which is tried next.

use std::time::Duration;

use jiff::Timestamp;
use tenon_api::{
    ImageState::{self, *},
    ImageVersion, Span, time,
};

use super::split_version;
use crate::class::ImagePolicy;

/// How many versions before the one in use the status keeps, to roll back to.
const MOST_OLDER: usize = 3;
const MOST_NEWER: usize = 30;

/// What is known of a class's images before a check.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ImageHistory {
    /// The IDs that new nodes have booted so far.
    pub in_use: Vec<String>,
    pub versions: Vec<ImageVersion>,
    /// The images of the class's claims. `None` unless they were listed, which is needed only until one is good.
    pub of_claims: Option<Vec<String>>,
}

/// Whether a version in `state` takes this verdict.
pub(crate) fn takes(state: ImageState, verdict: ImageState) -> bool {
    matches!((state, verdict), (Candidate, Good | Failed) | (Unproven, Good) | (Failed, Candidate))
}

/// Applies each verdict to its version, if that takes it.
pub(crate) fn judge(versions: &mut [ImageVersion], verdicts: &[ImageVersion]) {
    for version in versions {
        if let Some(verdict) = verdicts.iter().find(|it| it.is(&version.id) && takes(version.state, it.state))
        {
            (version.state, version.message) = (verdict.state, verdict.message.clone());
        }
    }
}

/// Gives states to one image's usable versions, which are `listed` oldest first. Returns the ID of the one to use,
/// and those that are worth showing. `None` if all are rejected.
pub(super) fn promote(
    listed: &[ImageVersion],
    policy: &ImagePolicy,
    history: &ImageHistory,
    now: Timestamp,
) -> Option<(String, Vec<ImageVersion>)> {
    let known = |at: usize| history.versions.iter().find(|it| it.is(&listed[at].id));
    let was = |at: usize| known(at).map(|it| it.state);
    let is_named = |at: usize, name: &String| split_version(&listed[at].id).1 == Some(name);
    let is_among = |at: usize, ids: &[String]| ids.iter().any(|id| listed[at].is(id));
    let published =
        |at: usize| listed[at].published_at.or(known(at).and_then(|it| it.published_at)).unwrap_or(now);
    let min_age = policy.min_age.as_ref().map_or(Duration::ZERO, Span::duration);

    let is_rejected = |at: usize| policy.reject.iter().any(|name| is_named(at, name));
    let is_good = |at: usize| {
        matches!(was(at), Some(Good | Previous)) || policy.promote.iter().any(|it| is_named(at, it))
    };
    let has_failed = |at: usize| was(at) == Some(Failed);
    let is_ripe = |at: usize| min_age.is_zero() || time::left(published(at), min_age, now).is_none();
    let newest =
        |wanted: &dyn Fn(usize) -> bool| (0..listed.len()).rfind(|at| !is_rejected(*at) && wanted(*at));

    let current = (0..listed.len()).rfind(|at| is_among(*at, &history.in_use));
    let has_nodes = history.of_claims.as_ref().is_none_or(|images| !images.is_empty());
    let running = history.of_claims.as_deref().filter(|_| current.is_none()).unwrap_or_default();
    let is_kept = |at| is_good(at) || (has_nodes && (current == Some(at) || is_among(at, running)));
    let chosen = newest(&is_kept)
        // A roll-back must not go forward to a version that nothing has tried.
        .or_else(|| newest(&|at| current.is_some_and(|it| is_rejected(it) && at < it) && !has_failed(at)))
        .or_else(|| newest(&|at| !has_failed(at) && is_ripe(at)))
        .or_else(|| (0..listed.len()).find(|at| !is_rejected(*at) && !has_failed(*at)))
        .or_else(|| newest(&|_| true))?;
    // Once a version has failed, no older one is tried in its place: a canary for each would go on for long.
    let candidate =
        newest(&|at| at > chosen && (is_ripe(at) || has_failed(at))).filter(|at| !has_failed(*at));

    let shown = |at: usize| {
        let state = match () {
            () if at == chosen => {
                if is_good(at) {
                    Good
                } else {
                    Unproven
                }
            }
            () if is_rejected(at) => Rejected,
            () if has_failed(at) && !is_good(at) => Failed,
            () if at < chosen => is_good(at).then_some(Previous)?,
            () if candidate == Some(at) => Candidate,
            () => (!is_ripe(at)).then_some(TooNew)?,
        };
        let message = known(at).filter(|_| state == Failed).map(|it| it.message.clone()).unwrap_or_default();
        Some(ImageVersion { id: listed[at].id.clone(), state, message, published_at: Some(published(at)) })
    };
    let newer = (chosen..listed.len()).filter_map(shown).take(MOST_NEWER);
    // A failed version is remembered as far back as a roll-back can go, which must not land on it.
    let mut kept = 0;
    let is_in_reach = |version: &ImageVersion| {
        kept += usize::from(version.state != Failed);
        kept <= MOST_OLDER
    };
    let mut versions: Vec<_> =
        (0..chosen).rev().filter_map(shown).take(MOST_NEWER).take_while(is_in_reach).collect();
    versions.reverse();
    versions.extend(newer);
    Some((listed[chosen].id.clone(), versions))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Versions 1 to 4 were published on those days, and it is the end of day 4. A state is a letter for each version.
    fn states(before: &str, policy: Value, has_nodes: bool) -> String {
        const LETTERS: [(char, ImageState); 7] = [
            ('G', Good),
            ('U', Unproven),
            ('C', Candidate),
            ('N', TooNew),
            ('F', Failed),
            ('R', Rejected),
            ('P', Previous),
        ];
        let day = |day: i64| Timestamp::from_second(day * 86_400).unwrap();
        let id = |number: i64| format!("/image/versions/{number}.0.0");
        let listed = [1, 2, 3, 4]
            .map(|it| ImageVersion { published_at: Some(day(it)), ..ImageVersion::new(&id(it), Good) });
        let state = |letter| LETTERS.iter().find(|it| it.0 == letter).map(|it| it.1);
        let versions: Vec<_> = (1..)
            .zip(before.chars())
            .filter_map(|(at, it)| Some(ImageVersion::new(&id(at), state(it)?)))
            .collect();
        let in_use = versions
            .iter()
            .filter(|it| matches!(it.state, Good | Unproven))
            .take(1)
            .map(|it| it.id.clone())
            .collect();
        let history =
            ImageHistory { in_use, versions, of_claims: Some(Vec::from_iter(has_nodes.then(|| id(2)))) };
        let Some((chosen, after)) =
            promote(&listed, &serde_json::from_value(policy).unwrap(), &history, day(5))
        else {
            return "none".to_owned();
        };
        assert!(after.iter().all(|it| (it.id == chosen) == matches!(it.state, Good | Unproven)));
        let letter = |id: &str| {
            LETTERS.iter().find(|(_, state)| after.iter().any(|it| it.id == id && it.state == *state))
        };
        listed.iter().map(|it| letter(&it.id).map_or('.', |it| it.0)).collect()
    }

    #[test]
    fn only_a_verdict_or_a_user_moves_a_fleet_to_another_version() {
        for (before, policy, has_nodes, expected) in [
            ("....", json!({}), false, "...U"),
            (".U..", json!({}), false, "...U"),
            (".U..", json!({}), true, ".U.C"),
            // The class was restored without its status.
            ("....", json!({}), true, ".U.C"),
            (".G..", json!({}), false, ".G.C"),
            (".G.G", json!({}), true, ".P.G"),
            (".G.F", json!({}), true, ".G.F"),
            (".GF.", json!({}), true, ".GFC"),
            (".PFG", json!({}), true, ".PFG"),
            (".PFG", json!({"reject": ["4.0.0"]}), true, ".GFR"),
            (".G..", json!({"minAge": "36h"}), true, ".GCN"),
            ("....", json!({"minAge": "36h"}), false, "..UN"),
            ("....", json!({"minAge": "900h"}), false, "UNNN"),
            (".G.F", json!({"promote": "4.0.0", "minAge": "900h"}), true, ".P.G"),
            (".G..", json!({"promote": "1.0.0"}), true, "PG.C"),
            (".G.C", json!({"reject": ["4.0.0"]}), true, ".GCR"),
            ("P.G.", json!({"reject": ["3.0.0"]}), true, "G.RC"),
            ("..G.", json!({"reject": ["3.0.0"]}), true, ".URC"),
            (".G..", json!({"reject": ["1.0.0", "2.0.0", "3.0.0", "4.0.0"]}), true, "none"),
        ] {
            assert_eq!(states(before, policy.clone(), has_nodes), expected, "{before} {policy}");
        }
    }
}
