//! Asks the API server what another user may do. It answers an access review and does not store it.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview};
use kube::{Api, Client};

pub async fn is_allowed(
    client: &Client,
    user: &str,
    groups: &[String],
    access: ResourceAttributes,
) -> kube::Result<bool> {
    let mut review = SubjectAccessReview::default();
    (review.spec.user, review.spec.groups) = (Some(user.to_owned()), Some(groups.to_vec()));
    review.spec.resource_attributes = Some(access);
    let answer = Api::all(client.clone()).create(&Default::default(), &review).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
