//! Starts everything, and stops everything when any part of it stops.

use std::{io, time::Duration};

use futures::{
    FutureExt,
    future::{LocalBoxFuture, OptionFuture},
};
use k8s_openapi::api::core::v1::Namespace;
use prometheus_client::registry::Registry;
use tenon_api::{NodeClaim, NodePool, ProvisioningRequest};
use tenon_runtime::Election;
use tokio::task::JoinSet;

use crate::{
    observe::Observer,
    pause,
    reader::Reader,
    server::Server,
    watch,
    wiring::{Dependencies, Handles},
};

#[derive(Debug, thiserror::Error)]
pub enum Stopped {
    #[error(transparent)]
    Server(#[from] io::Error),
    /// The process must start afresh: its index may be as cut off as its Lease was.
    #[error("lost the leader's Lease")]
    LostLease,
    #[error("a background task ended: {0}")]
    TaskEnded(String),
}

/// Runs until `shutdown` resolves, and then hands the Lease over.
///
/// A future is compiled where it is polled. Boxing keeps the controllers' code together in this crate,
/// so that fewer pages of the binary are resident.
pub fn run(
    dependencies: Dependencies,
    registry: Registry,
    shutdown: LocalBoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, Result<(), Stopped>> {
    Box::pin(manage(Handles::new(dependencies), registry, shutdown))
}

async fn manage(
    handles: Handles,
    mut registry: Registry,
    shutdown: LocalBoxFuture<'static, ()>,
) -> Result<(), Stopped> {
    let server = Server::bind(&handles.settings).await?;
    // No two live processes of a host share a port, and a restarted one gets the same identity.
    let identity = format!(
        "{}_{}",
        nix::unistd::gethostname().map_err(io::Error::from)?.display(),
        server.health_port()?
    );
    let observer = handles.settings.observe.then(|| handles.observer(&mut registry));
    let serving = server.serve(handles.scraper(registry));
    let stop = async {
        tokio::select! { () = shutdown => Ok(()), served = serving => served.map_err(Stopped::from), }
    };
    run_until(handles, identity, observer, stop).await
}

/// As [`run`], with no listener and no observe mode. `identity` is the replica's name in the Lease.
pub fn run_without_servers(
    dependencies: Dependencies,
    identity: String,
    shutdown: LocalBoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, Result<(), Stopped>> {
    Box::pin(run_until(Handles::new(dependencies), identity, None, shutdown.map(Ok)))
}

async fn run_until(
    handles: Handles,
    identity: String,
    observer: Option<Observer>,
    stop: impl Future<Output = Result<(), Stopped>>,
) -> Result<(), Stopped> {
    let (settings, gate) = (&handles.settings, handles.client.gate());
    let mut election = (!settings.disable_leader_election)
        .then(|| Election::new(&handles.client, settings.lease(), identity, gate.clone()));

    let (mut background, mut controllers) = (JoinSet::new(), JoinSet::new());
    let listed = watch::start(&handles.client, &handles.reader, settings.feature_gates, &mut background);
    background.spawn(handles.cluster.classes.clone().run());
    background.spawn(handles.cluster.market.clone().run());

    let mut has_led = false;
    let leading = async {
        listed.await;
        handles.buffer_templates().start(&mut controllers).await;
        if let Some(observer) = observer {
            controllers.spawn(observer.run());
            return first_to_end(&mut controllers).await;
        }
        match &mut election {
            Some(election) => election.acquire().await,
            None => gate.lead(),
        }
        has_led = true;
        tokio::select! {
            Some(()) = OptionFuture::from(election.as_mut().map(Election::renew_until_lost)) => Stopped::LostLease,
            stopped = control(&handles, &mut controllers) => stopped,
        }
    };
    let outcome = tokio::select! {
        outcome = stop => outcome,
        stopped = leading => Err(stopped),
        stopped = first_to_end(&mut background) => Err(stopped),
    };

    gate.resign();
    controllers.shutdown().await;
    background.shutdown().await;
    if let Some(election) = election.as_mut().filter(|_| has_led) {
        election.release().await;
    }
    outcome
}

async fn control(handles: &Handles, controllers: &mut JoinSet<()>) -> Stopped {
    while let Err(error) =
        catch_up(&handles.reader, handles.settings.feature_gates.provisioning_request).await
    {
        tracing::warn!(%error, "cannot read the claims, the pools and the pause");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    tracing::info!("leading");

    handles.spawn_controllers(controllers);
    first_to_end(controllers).await
}

/// Reads again what the last leader may have written or obeyed. A standby's watches can lag behind it.
async fn catch_up(reader: &Reader, serves_requests: bool) -> tenon_runtime::Result<()> {
    reader.refresh_all::<NodeClaim>().await?;
    reader.refresh_all::<NodePool>().await?;
    // Without the right to read requests, other pods must still get nodes. The watch reports the refusal.
    if serves_requests
        && let Err(error) = reader.refresh_all::<ProvisioningRequest>().await
        && error.code() != Some(403)
    {
        return Err(error);
    }
    reader.refresh::<Namespace>(pause::NAMESPACE).await.map(drop)
}

async fn first_to_end(tasks: &mut JoinSet<()>) -> Stopped {
    let error = tasks.join_next().await.and_then(Result::err);
    Stopped::TaskEnded(error.map_or_else(|| "it returned".to_owned(), |error| error.to_string()))
}
