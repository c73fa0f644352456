//! What there is to say about the pause.

use tenon_api::Pause;
use tenon_state::Index;

/// What this leader has said so far.
#[derive(Default)]
pub struct Published {
    pub pause: Pause,
    /// The ID of the last request that was acknowledged.
    pub request: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Tell each pool that the pause has changed.
    Announce(Pause),
    /// Answer the `tenon pause` that made this request.
    Acknowledge(Pause, String),
}

pub fn next(index: &Index, published: &Published) -> Vec<Step> {
    let pause = index.pause();
    let request =
        index.pause_request().filter(|id| pause != Pause::Off && published.request.as_deref() != Some(id));
    let announce = (pause != published.pause).then_some(Step::Announce(pause));
    announce.into_iter().chain(request.map(|id| Step::Acknowledge(pause, id.to_owned()))).collect()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Namespace;
    use tenon_api::{
        Pause::{All, Off},
        names::annotation,
    };

    use super::{Step::*, *};
    use crate::fixtures::{World, annotated};

    #[test]
    fn each_change_is_announced_and_each_request_acknowledged_once() {
        let cases = [
            (Off, Off, None, vec![]),
            (All, Off, None, vec![Announce(All), Acknowledge(All, "new".into())]),
            (All, All, Some("old"), vec![Acknowledge(All, "new".into())]),
            (All, All, Some("new"), vec![]),
            (Off, All, Some("old"), vec![Announce(Off)]),
        ];
        for (stored, pause, request, expected) in cases {
            let mut namespace = annotated(Namespace::default(), annotation::PAUSE_REQUEST, "new");
            namespace.metadata.name = Some("kube-system".into());
            let namespace = stored
                .annotation()
                .into_iter()
                .fold(namespace, |it, value| annotated(it, annotation::PAUSE, value));
            let published = Published { pause, request: request.map(str::to_owned) };
            assert_eq!(next(&World::new().with(namespace).index, &published), expected);
        }
    }
}
