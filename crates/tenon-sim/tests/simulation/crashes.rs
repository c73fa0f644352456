//! Kills the controller at each write of each job in turn, and expects the job done all the same.
//!
//! Every run of a job has the same seed, so its writes are the same up to the crash, and none is left out.

use crate::support::*;

/// Longer than a restart, and than the validation of a consolidation.
const QUIET: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, Debug)]
enum Job {
    Launch,
    FailedScript,
    Drift,
    Consolidation,
    Termination,
    Emptiness,
}

#[test]
fn a_launch_survives_a_crash_at_every_write() {
    crash_throughout(Job::Launch);
}

#[test]
fn a_failed_script_survives_a_crash_at_every_write() {
    crash_throughout(Job::FailedScript);
}

#[test]
fn drift_survives_a_crash_at_every_write() {
    crash_throughout(Job::Drift);
}

#[test]
fn a_consolidation_survives_a_crash_at_every_write() {
    crash_throughout(Job::Consolidation);
}

#[test]
fn a_termination_survives_a_crash_at_every_write() {
    crash_throughout(Job::Termination);
}

#[test]
fn the_removal_of_an_empty_node_survives_a_crash_at_every_write() {
    crash_throughout(Job::Emptiness);
}

fn crash_throughout(job: Job) {
    for takes_effect in [false, true] {
        let crashes = (0..).take_while(|writes| job.run(*writes, takes_effect)).count();
        // The shortest job taints a node, deletes its claim and its VM, and removes two finalizers.
        assert!(crashes >= 5, "{job:?} crashed only {crashes} times");
        println!("{job:?} has {crashes} writes");
    }
}

impl Job {
    /// Returns whether the job had more than `writes` writes, and so crashed.
    fn run(self, writes: u32, takes_effect: bool) -> bool {
        let mut setup = setup(&[]);
        setup.sizes.retain(|size| [SMALL, LARGE, OTHER_SMALL].contains(&size.name.as_str()));
        tenon_sim::script(setup, move |sim| {
            let point =
                format!("{self:?}, {} write {}", if takes_effect { "after" } else { "before" }, writes + 1);
            self.prepare(sim);
            let requests = || sim.azure_requests().iter().filter(|request| request.is_vm_put()).count();
            let (old, earlier) = (name_set(&sim.all(NodeClaim)), requests());

            sim.act(Action::CrashAtWrite { after: writes, takes_effect });
            self.begin(sim);
            let is_done = || {
                let claims = sim.all(NodeClaim);
                claims.iter().map(|claim| claim.label(INSTANCE_TYPE)).eq(self.size_left().map(Some))
                    && claims.iter().all(|claim| claim.is_ready && !old.contains(&claim.name))
            };
            sim.wait_until(&format!("the end of {point}"), is_done);
            sim.settle(QUIET);
            assert!(is_done(), "{point} was undone");
            assert_eq!(requests() - earlier, self.vms_needed(), "VMs asked for in {point}");
            assert!(sim.all(NodeClaim).iter().all(|claim| is_at_rest(claim)), "{point}");
            sim.has_reached("the leader crashed at a write")
        })
    }

    fn prepare(self, sim: &Simulation) {
        sim.apply([
            with_budget(pool("default", &[SMALL, LARGE]), "1"),
            deployment("bulk", 0, "2500m", "1Gi"),
            deployment("budgeted", 0, "200m", "64Mi"),
            disruption_budget("budgeted", 1),
        ]);
        if !matches!(self, Self::Launch | Self::FailedScript) {
            Self::Launch.begin(sim);
            sim.wait_for_pods("budgeted", 2);
        }
        sim.settle(Duration::from_secs(20));
    }

    fn begin(self, sim: &Simulation) {
        match self {
            Self::Launch | Self::FailedScript => {
                sim.inject(Azure::FailCse { count: matches!(self, Self::FailedScript).into() });
                sim.scale("bulk", 1);
                sim.scale("budgeted", 2);
            }
            Self::Drift => sim.patch(NodePool, "default", relabel("b")),
            Self::Consolidation => sim.scale("bulk", 0),
            Self::Termination => sim.delete(Node, &sim.all(Node)[0].name),
            Self::Emptiness => ["bulk", "budgeted"].into_iter().for_each(|app| sim.scale(app, 0)),
        }
    }

    /// The size of the one node that the job leaves.
    fn size_left(self) -> Option<&'static str> {
        match self {
            Self::Emptiness => None,
            Self::Consolidation => Some(SMALL),
            Self::Launch | Self::FailedScript | Self::Drift | Self::Termination => Some(LARGE),
        }
    }

    fn vms_needed(self) -> usize {
        match self {
            Self::Emptiness => 0,
            Self::Launch | Self::Drift | Self::Consolidation | Self::Termination => 1,
            Self::FailedScript => 2,
        }
    }
}

/// What the auditor does not ask of a claim at rest.
fn is_at_rest(claim: &Object) -> bool {
    claim.record(PLAN)["pods"].is_null() && claim.true_since("DisruptionReason").is_none()
}
