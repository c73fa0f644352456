//! Starts everything, and stops everything when any part of it stops.

use std::{io, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{LocalBoxFuture, OptionFuture},
};
use prometheus_client::registry::Registry;
use tokio::task::JoinSet;

use crate::{
    Context, capacity, disruption, drift, garbage, index::Index, leader::Election, lifecycle,
    observe::Observer, pause, pool, provisioning, reservation, server::Server, termination, watch,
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
    context: Arc<Context>,
    registry: Registry,
    shutdown: LocalBoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, Result<(), Stopped>> {
    Box::pin(manage(context, registry, shutdown))
}

async fn manage(
    context: Arc<Context>,
    mut registry: Registry,
    shutdown: LocalBoxFuture<'static, ()>,
) -> Result<(), Stopped> {
    let server = Server::bind(&context.settings).await?;
    // No two live processes of a host share a port, and a restarted one gets the same identity.
    let identity = format!(
        "{}_{}",
        nix::unistd::gethostname().map_err(io::Error::from)?.display(),
        server.health_port()?
    );
    let observer = context.settings.observe.then(|| Observer::new(&mut registry));
    let serving = server.serve(context.clone(), registry);
    let stop = async {
        tokio::select! { () = shutdown => Ok(()), served = serving => served.map_err(Stopped::from), }
    };
    run_until(context, identity, observer, stop).await
}

/// As [`run`], with no listener and no observe mode. `identity` is the replica's name in the Lease.
pub fn run_without_servers(
    context: Arc<Context>,
    identity: String,
    shutdown: LocalBoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, Result<(), Stopped>> {
    Box::pin(run_until(context, identity, None, shutdown.map(Ok)))
}

async fn run_until(
    context: Arc<Context>,
    identity: String,
    observer: Option<Observer>,
    stop: impl Future<Output = Result<(), Stopped>>,
) -> Result<(), Stopped> {
    let mut election = (!context.settings.disable_leader_election)
        .then(|| Election::new(context.client.kube(), &context.settings, identity, context.gate.clone()));

    let (mut background, mut controllers) = (JoinSet::new(), JoinSet::new());
    let listings = watch::start(&context, &mut background);
    background.spawn(context.cloud.clone().run());

    let mut has_led = false;
    let leading = async {
        futures::future::join_all(listings).await;
        context.update(Index::track_changes);
        capacity::templates::start(&context, &mut controllers).await;
        if let Some(observer) = observer {
            controllers.spawn(observer.run(context.clone()));
            return first_to_end(&mut controllers).await;
        }
        match &mut election {
            Some(election) => election.campaign().await,
            None => context.gate.lead(),
        }
        has_led = true;
        tokio::select! {
            Some(()) = OptionFuture::from(election.as_mut().map(Election::hold)) => Stopped::LostLease,
            stopped = control(&context, &mut controllers) => stopped,
        }
    };
    let outcome = tokio::select! {
        outcome = stop => outcome,
        stopped = leading => Err(stopped),
        stopped = first_to_end(&mut background) => Err(stopped),
    };

    context.gate.resign();
    controllers.shutdown().await;
    background.shutdown().await;
    if let Some(election) = election.as_mut().filter(|_| has_led) {
        election.release().await;
    }
    outcome
}

async fn control(context: &Arc<Context>, controllers: &mut JoinSet<()>) -> Stopped {
    while let Err(error) = watch::catch_up(context).await {
        tracing::warn!(%error, "cannot read the claims, the pools and the pause");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    tracing::info!("leading");

    let sender = context.clone();
    controllers.spawn(async move { sender.events.run(&sender.client).await });
    controllers.spawn(pool::run(context.clone()));
    controllers.spawn(provisioning::run(context.clone()));
    controllers.spawn(reservation::run(context.clone()));
    controllers.spawn(lifecycle::run(context.clone()));
    controllers.spawn(drift::run(context.clone()));
    controllers.spawn(disruption::run(context.clone()));
    controllers.spawn(termination::run(context.clone()));
    controllers.spawn(garbage::run(context.clone()));
    controllers.spawn(pause::run(context.clone()));
    capacity::spawn(context, controllers);
    first_to_end(controllers).await
}

async fn first_to_end(tasks: &mut JoinSet<()>) -> Stopped {
    let error = tasks.join_next().await.and_then(Result::err);
    Stopped::TaskEnded(error.map_or_else(|| "it returned".to_owned(), |error| error.to_string()))
}
