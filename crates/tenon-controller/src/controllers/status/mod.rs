//! Publishes what only this process knows in the ControllerStatus, and carries out the requests in that.

mod decision;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use kube::api::ListParams;
use tenon_api::{
    ControllerStatus, ControllerStatusSpec, FailedImage, ImageState, ImageVersion, PoolBackOff, Published,
};
use tenon_runtime::{Client, ReconcileErrors, Result, Write, WriteIntent, now};
use tokio::time::Instant;

use self::decision::Pace;
use crate::{brake_writer::BrakeWriter, cluster::Cluster, pacing, settings::Settings, writer::Writer};

const NAME: &str = "status";
/// How often the object is looked for while its CRD or the right to it is missing.
const LOOK_AGAIN: Duration = Duration::from_secs(30);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub client: Client,
    pub writer: Arc<Writer>,
    pub brakes: Arc<BrakeWriter>,
    pub errors: ReconcileErrors,
    pub settings: Arc<Settings>,
}

#[derive(Default)]
struct Memory {
    pace: Pace,
    looked_at: Option<Instant>,
    /// The requests that have been carried out. `None` until the object has been seen.
    done: Option<ControllerStatusSpec>,
    /// At the last pass. A watch that fails only for a moment is not published.
    failing_watches: Vec<String>,
}

impl Controller {
    pub async fn run(self) {
        let mut memory = Memory::default();
        loop {
            let started = Instant::now();
            if let Err(error) = self.pass(&mut memory).await {
                self.errors.report(NAME, None, &error);
            }
            pacing::poll(started).await;
        }
    }

    async fn pass(&self, memory: &mut Memory) -> Result<()> {
        let stored = self.cluster.index().controller_status().cloned();
        let Some(object) = stored else { return self.create(memory).await };
        let old = object.status.clone().unwrap_or_default();
        let done = memory.done.get_or_insert_with(|| old.done.clone().unwrap_or_default());
        let has_request = *done != object.spec;
        if has_request {
            self.carry_out(&object.spec, done).await?;
            done.clone_from(&object.spec);
        }
        let new = Published { changed_at: old.changed_at, ..self.observe(memory) };
        if new != old && (has_request || memory.pace.take(Instant::now())) {
            self.writer.write_status(&*object, &old, &Published { changed_at: Some(now()), ..new }).await?;
        }
        Ok(())
    }

    /// Reads first, so that a cluster with the CRDs or roles of an earlier release gets no write.
    async fn create(&self, memory: &mut Memory) -> Result<()> {
        if memory.looked_at.is_some_and(|at| at.elapsed() < LOOK_AGAIN) {
            return Ok(());
        }
        memory.looked_at = Some(Instant::now());
        let api = self.client.all::<ControllerStatus>();
        let create = async {
            let listed = api.list(&ListParams::default()).await?;
            if !listed.iter().any(|it| it.metadata.name.as_deref() == Some(ControllerStatus::NAME)) {
                let object = ControllerStatus::new(ControllerStatus::NAME, ControllerStatusSpec::default());
                api.create(WriteIntent::repeated(Write::Upkeep, NAME), &object).await?;
            }
            Ok(())
        };
        // The watch logs what is missing.
        create.await.or_else(|error: tenon_runtime::Error| match error.code() {
            Some(403 | 404 | 409) => Ok(()),
            _ => Err(error),
        })
    }

    async fn carry_out(&self, asked: &ControllerStatusSpec, done: &ControllerStatusSpec) -> Result<()> {
        let is_new = |asked: &Option<String>, done| asked.is_some() && asked != done;
        let cluster = &self.cluster;
        if is_new(&asked.retry_launches, &done.retry_launches) {
            let pools: Vec<_> = cluster.ownership.pools(&cluster.index()).cloned().collect();
            for pool in pools {
                self.brakes.release(&pool).await?;
            }
            cluster.findings.is_retry_asked.store(true, Relaxed);
            cluster.market.retry();
        }
        if is_new(&asked.retry_images, &done.retry_images) {
            for images in cluster.classes.images() {
                for failed in ImageVersion::set_aside(&images.versions) {
                    cluster
                        .classes
                        .judge_image(&images.class, ImageVersion::new(&failed.id, ImageState::Candidate));
                }
            }
        }
        Ok(())
    }

    fn observe(&self, memory: &mut Memory) -> Published {
        let (Self { cluster, client, settings, .. }, now) = (self, now());
        let failing =
            client.gate().watch_health().into_iter().filter_map(|(kind, works)| (!works).then_some(kind));
        let mut failing_watches = std::mem::replace(&mut memory.failing_watches, failing.collect());
        failing_watches.retain(|kind| memory.failing_watches.contains(kind));
        let index = cluster.index();
        let back_offs = cluster.ownership.pools(&index).filter_map(|pool| {
            let brake = cluster.brake(pool, now);
            let (until, message) = (brake.wait_end()?, brake.why_backing_off(now)?);
            Some(PoolBackOff { node_pool: pool.name().to_owned(), until, message })
        });
        let images = cluster.classes.images();
        let failed_images = images.iter().flat_map(|images| {
            ImageVersion::set_aside(&images.versions).last().map(|version| FailedImage {
                node_class: images.class.name.clone(),
                id: version.id.clone(),
                message: version.message.clone(),
            })
        });
        let namespace = Some(settings.leader_election_namespace.as_str()).filter(|it| !it.is_empty());
        let lease =
            format!("{}/{}", namespace.unwrap_or(client.default_namespace()), settings.leader_election_name);
        Published {
            changed_at: None,
            lease: Some(lease).filter(|_| !settings.disable_leader_election),
            cloud: Some(Arc::unwrap_or_clone(cluster.market.status())),
            failing_watches,
            back_offs: back_offs.collect(),
            spend_cap: settings.max_hourly_spend,
            waiting_pods: decision::waiting_pods(cluster, client.gate(), now),
            kept_nodes: decision::kept_nodes(cluster, client.gate(), now),
            failed_images: failed_images.collect(),
            done: memory.done.clone().filter(|done| *done != ControllerStatusSpec::default()),
        }
    }
}
