//! `tenon retry`: asks the leader to try again what it has given up on for now.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use jiff::Timestamp;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tenon_api::{ControllerStatus, ControllerStatusSpec, text};
use tenon_report::output::say;

use crate::connection::{Connection, block_on};

const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    /// Give each image that was set aside another canary, in place of retrying launches
    #[arg(long)]
    images: bool,
    /// How long to wait for the leader to carry it out
    #[arg(long, default_value = "30s", value_parser = tenon_api::parse_duration, value_name = "DURATION")]
    wait: Duration,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        let (api, token) =
            (Api::<ControllerStatus>::all(args.connection.client().await?), Timestamp::now().to_string());
        let mut request = ControllerStatusSpec::default();
        *(if args.images { &mut request.retry_images } else { &mut request.retry_launches }) = Some(token);
        match api
            .patch(ControllerStatus::NAME, &PatchParams::default(), &Patch::Merge(json!({"spec": request})))
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                bail!(
                    "there is no ControllerStatus: apply the CRDs and roles of this release, and let the controller run"
                )
            }
            outcome => outcome.context("cannot store the request")?,
        };
        // A later request of the same kind covers this one.
        let is_done = |it: ControllerStatus| it.status.and_then(|status| status.done) == Some(it.spec);
        let done = async {
            while !is_done(api.get(ControllerStatus::NAME).await?) {
                tokio::time::sleep(POLL).await;
            }
            kube::Result::<()>::Ok(())
        };
        let late = || {
            format!(
                "the request is stored, but no leader has carried it out within {}",
                text::duration(args.wait)
            )
        };
        tokio::time::timeout(args.wait, done)
            .await
            .ok()
            .with_context(late)?
            .context("cannot read the ControllerStatus")?;
        say(if args.images {
            "Each image that was set aside is a candidate again."
        } else {
            "Tenon avoids no offering, has ended its back-offs, and reads the quota again."
        });
        Ok(ExitCode::SUCCESS)
    })
}
