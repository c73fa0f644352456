//! Makes the shared handles, and gives each controller those that it needs. No controller sees [`Handles`].

use std::sync::Arc;

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use tenon_cloud::Cloud;
use tenon_planner::Options;
use tenon_runtime::{Client, ReconcileErrors};
use tenon_state::Transition;
use tokio::task::JoinSet;

use crate::{
    brake_writer::BrakeWriter,
    cluster::Cluster,
    controllers::{
        buffer, commitment, disruption, drift, garbage, image, interruption, launch, lifecycle, overlay,
        pause, pool, provisioning, repair, request, reservation, silent_node, static_pool, status,
        termination,
    },
    events::Recorder,
    interruptions::Interruptions,
    machines::MeteredMachines,
    metrics::Metrics,
    observe::{Gauges, Observer},
    ownership::Ownership,
    planning::{Buyer, Planner},
    reader::Reader,
    scrape::Scraper,
    settings::Settings,
    store::Store,
    writer::{PodWriter, Writer},
};

/// What the controllers need from the program that runs them.
pub struct Dependencies {
    pub settings: Settings,
    pub planner: Options,
    /// The one that `cloud` was made with, so that both share a write gate.
    pub client: Client,
    pub cloud: Cloud,
    pub errors: ReconcileErrors,
}

#[derive(Clone)]
pub struct Handles {
    pub settings: Arc<Settings>,
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub reader: Arc<Reader>,
    pub writer: Arc<Writer>,
    pub machines: Arc<MeteredMachines>,
    pods: Arc<PodWriter>,
    planner: Planner,
    buyer: Arc<Buyer>,
    brakes: Arc<BrakeWriter>,
    interruptions: Arc<Interruptions>,
    events: Arc<Recorder>,
    metrics: Arc<Metrics>,
    errors: ReconcileErrors,
    process_started_at: Timestamp,
}

/// `hand!(handles, Type { a, b; c: value })` is a `Type` with clones of the handles `a` and `b`, and the field `c`.
macro_rules! hand {
    ($handles:expr, $($path:ident)::+ { $($handle:ident),+ $(; $($field:ident: $value:expr),+)? }) => {
        $($path)::+ { $($handle: $handles.$handle.clone(),)+ $($($field: $value,)+)? }
    };
}

impl Handles {
    pub fn new(Dependencies { settings, planner, client, cloud, errors }: Dependencies) -> Self {
        let (settings, events, metrics) =
            (Arc::new(settings), Arc::new(Recorder::default()), Arc::new(Metrics::new()));
        let observed = if settings.observe { cloud.classes.observed_kinds() } else { &[] };
        let ownership = Ownership::new(cloud.classes.kinds(), observed);
        let store = Arc::new(Store::new(
            client.gate().clone(),
            count_transitions(metrics.clone(), ownership.clone()),
        ));
        let cluster = Arc::new(Cluster::new(store.clone(), ownership, &cloud, settings.clone()));
        let reader = Arc::new(Reader::new(client.clone(), store.clone(), events.clone()));
        let writer = Arc::new(Writer::new(client.clone(), reader.clone(), metrics.clone()));
        let brakes = Arc::new(BrakeWriter {
            cluster: cluster.clone(),
            writer: writer.clone(),
            events: events.clone(),
            metrics: metrics.clone(),
            history_lock: Default::default(),
            counted: Default::default(),
        });
        let buyer = Arc::new(Buyer {
            cluster: cluster.clone(),
            client: client.clone(),
            brakes: brakes.clone(),
            events: events.clone(),
            metrics: metrics.clone(),
            reserves_nodes: settings.reserve_nodes,
            planning_lock: Default::default(),
        });
        Self {
            machines: Arc::new(MeteredMachines::new(cloud.machines, cloud.name, metrics.clone())),
            pods: Arc::new(PodWriter::new(client.clone(), store)),
            planner: Planner { options: planner, metrics: metrics.clone(), errors: errors.clone() },
            interruptions: Arc::new(Interruptions {
                cluster: cluster.clone(),
                events: events.clone(),
                metrics: metrics.clone(),
            }),
            process_started_at: tenon_runtime::now(),
            settings,
            client,
            cluster,
            reader,
            writer,
            buyer,
            brakes,
            events,
            metrics,
            errors,
        }
    }

    /// Starts what only the leader runs.
    pub fn spawn_controllers(&self, tasks: &mut JoinSet<()>) {
        let (settings, options) = (&self.settings, self.planner.options.clone());
        // Before the first plan, which would otherwise buy what the last leader had learned to avoid.
        if let Some(earlier) = self.cluster.index().published().and_then(|it| it.cloud.as_ref()) {
            self.cluster.market.restore(earlier);
        }
        tasks.spawn(
            hand!(self, status::Controller { cluster, client, writer, brakes, errors, settings }).run(),
        );
        let image = hand!(self, image::Controller {
            cluster, writer, brakes, events, errors; options: settings.disruption_options(options.clone())
        });
        tasks.spawn(image.run());
        let interruption = hand!(self, interruption::Controller {
            cluster, writer, interruptions, events, errors; options: settings.disruption_options(options.clone())
        });
        tasks.spawn(interruption.run());
        self.spawn_termination(tasks);
        tasks.spawn(hand!(self, pool::Controller { cluster, writer, errors }).run());
        tasks.spawn(
            hand!(
                self,
                provisioning::Controller { cluster, writer, planner, buyer, events, errors, settings }
            )
            .run(),
        );
        tasks.spawn(
            hand!(self, reservation::Controller { cluster, writer, pods, events, errors, settings }).run(),
        );
        tasks.spawn(
            hand!(self, launch::Controller { cluster, writer, machines, buyer, brakes, events, errors })
                .run(),
        );
        let lifecycle = hand!(
            self,
            lifecycle::Controller { cluster, writer, machines, brakes, events, metrics, errors, settings }
        );
        tasks.spawn(lifecycle.run());
        let drift = hand!(self, drift::Controller {
            cluster, writer, events, errors; interval: settings.disruption.drift_interval
        });
        tasks.spawn(drift.run());
        let disruption = hand!(self, disruption::Controller {
            cluster, reader, writer, buyer, events, metrics, errors;
            settings: settings.disruption.clone(), options: settings.disruption_options(options.clone())
        });
        tasks.spawn(disruption.run());
        let garbage = hand!(self, garbage::Controller {
            cluster, reader, writer, machines, brakes, interruptions, events, metrics, errors;
            interval: settings.garbage_collection_interval
        });
        tasks.spawn(garbage.run());
        tasks.spawn(hand!(self, pause::Controller { cluster, reader, client, events, errors }).run());
        tasks.spawn(hand!(self, commitment::Controller { cluster, writer, events, errors }).run());

        tasks.spawn(hand!(self, request::Controller { cluster, writer, pods, buyer, events, errors, settings; options: options.clone() }).run());
        let gates = settings.feature_gates;
        if gates.static_capacity {
            let static_pool = hand!(self, static_pool::Controller {
                cluster, writer, buyer, brakes, events, errors; options: options
            });
            tasks.spawn(static_pool.run());
        }
        if gates.node_repair {
            let repair = hand!(self, repair::Controller {
                cluster, reader, writer, brakes, events, errors; policies: self.machines.repair_policies()
            });
            tasks.spawn(repair.run());
        } else {
            // Repair removes these nodes too.
            tasks.spawn(
                hand!(
                    self,
                    silent_node::Controller { cluster, reader, writer, machines, brakes, events, errors }
                )
                .run(),
            );
        }
        if gates.node_overlay {
            tasks.spawn(hand!(self, overlay::Controller { cluster, writer, events, errors }).run());
        }
        if gates.capacity_buffer {
            let buffer = hand!(self, buffer::Controller {
                cluster, writer, planner, buyer, events, errors; launch_backoff: settings.launch_backoff
            });
            tasks.spawn(buffer.run());
        }
    }

    /// Starts the termination controller and the sending of events, which is all that an uninstall needs.
    pub fn spawn_termination(&self, tasks: &mut JoinSet<()>) {
        let (events, client) = (self.events.clone(), self.client.clone());
        tasks.spawn(async move { events.run(&client).await });
        let termination = hand!(self, termination::Controller {
            cluster, reader, writer, pods, machines, events, metrics, errors, settings;
            process_started_at: self.process_started_at
        });
        tasks.spawn(termination.run());
    }

    pub fn buffer_templates(&self) -> buffer::Templates {
        hand!(self, buffer::Templates {
            client, errors; store: self.cluster.store.clone(), refresh: self.settings.buffer_refresh
        })
    }

    pub fn observer(&self, registry: &mut Registry) -> Observer {
        hand!(self, Observer { cluster, planner, settings; gauges: Gauges::new(registry) })
    }

    pub fn scraper(&self, registry: Registry) -> Scraper {
        hand!(self, Scraper {
            cluster, metrics, settings;
            registry: registry, gate: self.client.gate().clone(), started_at: self.process_started_at,
            disruption: self.settings.disruption_options(self.planner.options.clone())
        })
    }
}

fn count_transitions(metrics: Arc<Metrics>, ownership: Ownership) -> impl Fn(Transition) {
    move |transition| match transition {
        Transition::PoolRemoved(pool) if ownership.manages(pool.class()) => metrics.pool_removed(&pool),
        Transition::PoolRemoved(_) => {}
        Transition::NodeConditions { old, new } => metrics.node_changed(&old, &new),
        Transition::PodStarted { created_at } => metrics.pod_started(created_at),
    }
}
