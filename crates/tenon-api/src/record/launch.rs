//! What was true when a claim was made, kept on the claim so that drift can tell what has changed since.

use serde::{Deserialize, Serialize};

use super::Record;
use crate::{ResourceList, TemplateMetadata, names::annotation};

/// The annotation `tenon.dev/daemon-overhead`: what DaemonSets were expected to request on the claim's node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DaemonOverhead(pub ResourceList);

impl Record for DaemonOverhead {
    const ANNOTATION: &str = annotation::DAEMON_OVERHEAD;
}

impl Record for TemplateMetadata {
    const ANNOTATION: &str = annotation::TEMPLATE_METADATA;
}
