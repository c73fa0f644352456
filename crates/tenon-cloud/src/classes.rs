//! Node classes: whether each may launch, and whether a claim still matches its own.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tenon_api::{ImageState, ImageVersion, NodeClaim, NodeClassRef, NodePool, validation::Problem};

/// A class is known by its whole reference: two kinds may each have a class of the same name.
#[async_trait]
pub trait Classes: Send + Sync {
    /// Watches and checks the classes, for ever. It runs on a standby too, where the write gate is shut, and
    /// catches up on its writes within seconds of the gate opening.
    async fn run(self: Arc<Self>);

    /// The kinds of class that Tenon manages.
    fn kinds(&self) -> &[ClassKind];

    /// Other provisioners' kinds for this cloud. Observe mode plans for their pools, and nothing launches them.
    fn observed_kinds(&self) -> &[ClassKind] {
        &[]
    }

    /// A class of a kind that Tenon does not manage is `NotFound`. One of an observed kind is `Unknown` at first,
    /// until the provider can tell which catalog stands in for it.
    fn state(&self, class: &NodeClassRef) -> ClassState;

    /// What this cloud refuses in a pool, such as labels that it restricts.
    fn pool_problems(&self, pool: &NodePool) -> Vec<Problem>;

    /// What is likely a mistake in a pool and does not stop it, such as another cloud's labels.
    fn pool_warnings(&self, _pool: &NodePool) -> Vec<Problem> {
        Vec::new()
    }

    /// Whether a launched claim still matches its class. `Unknown` for a kind that Tenon does not manage.
    fn drift(&self, claim: &NodeClaim) -> Drift;

    /// For each class that is Ready. A claim that [is a canary](NodeClaim::is_image_canary) boots the candidate.
    fn images(&self) -> Vec<ClassImages> {
        Vec::new()
    }

    /// The ID of the candidate that would succeed the claim's image.
    fn candidate_for(&self, _claim: &NodeClaim) -> Option<String> {
        None
    }

    /// Makes a candidate `Good` or `Failed`, an unproven image `Good`, or a failed one a `Candidate` again. Any other
    /// verdict is ignored. It shows in [`Self::images`] and in the class's revision at once.
    fn judge_image(&self, _class: &NodeClassRef, _verdict: ImageVersion) {}
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClassImages {
    pub class: NodeClassRef,
    /// These two are for events.
    pub api_version: String,
    pub uid: Option<String>,
    /// How long a canary must run pods.
    pub soak: Duration,
    pub versions: Vec<ImageVersion>,
}

impl ClassImages {
    pub fn in_state(&self, state: ImageState) -> impl Iterator<Item = &ImageVersion> {
        self.versions.iter().filter(move |version| version.state == state)
    }

    pub fn has_candidate(&self) -> bool {
        self.in_state(ImageState::Candidate).next().is_some()
    }

    pub fn state_of(&self, id: &str) -> Option<ImageState> {
        self.versions.iter().find(|version| version.is(id)).map(|version| version.state)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClassKind {
    pub group: &'static str,
    pub kind: &'static str,
}

impl ClassKind {
    pub fn matches(&self, class: &NodeClassRef) -> bool {
        self.group == class.group && self.kind == class.kind
    }

    /// The reference to the class of this kind that has this name.
    pub fn named(&self, name: &str) -> NodeClassRef {
        NodeClassRef::new(self.group, self.kind, name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClassState {
    /// The provider has not read or checked the class yet.
    Unknown,
    NotFound,
    Terminating,
    NotReady {
        reason: String,
        message: String,
    },
    /// `revision` changes whenever new nodes would differ: the spec, the image, the version.
    Ready {
        generation: i64,
        revision: String,
    },
}

impl ClassState {
    /// Why the class cannot launch, worded to follow the class's name in a sentence: `does not exist`.
    pub fn problem(&self) -> Option<String> {
        match self {
            Self::Ready { .. } => None,
            Self::Unknown => Some("has not been checked yet".to_owned()),
            Self::NotFound => Some("does not exist".to_owned()),
            Self::Terminating => Some("is being deleted".to_owned()),
            Self::NotReady { message, .. } => Some(format!("is not ready: {message}")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Drift {
    /// The provider cannot tell now, so the claim's condition stays as it is.
    Unknown,
    None,
    /// The message says what changed, from what to what.
    Drifted {
        reason: String,
        message: String,
    },
}
