//! A seed's GPU workloads, queued Jobs and reserved capacity.

use serde_json::json;
use tenon_sandbox::Fault as AzureFault;

use super::{Action, Setup, all_sizes, generate::Dice, manifests::*};
use crate::Kind;

/// What a seed starts with, and what comes at any later time.
pub(super) fn draw(dice: &mut Dice, setup: &mut Setup) -> (Vec<Action>, Vec<Action>) {
    let (mut first, mut later) = (Vec::new(), Vec::new());
    let has_gpus = dice.percent(20);
    if has_gpus {
        add_gpu_sizes(setup);
        first.extend(gpu_driver().into_iter().chain([pool("gpu", &[ONE_GPU, FOUR_GPUS])]).map(Action::Apply));
        for number in 0..dice.0.usize(1..=2) {
            // No size has eight.
            let (name, gpus) = (format!("model{number}"), dice.one_of(&[1, 1, 1, 2, 2, 8]));
            later.push(Action::Apply(claiming(deployment(&name, dice.0.usize(1..4), "1", "2Gi"), gpus)));
            later.push(Action::Patch(
                Kind::Deployment,
                name.as_str().into(),
                json!({"spec": {"replicas": dice.0.usize(..4)}}),
            ));
        }
        later.push(Action::Patch(Kind::NodePool, "gpu".into(), relabel("research")));
    }
    if dice.percent(25) {
        match setup.flags.iter_mut().find(|flag| flag.starts_with("--feature-gates=")) {
            Some(gates) => gates.push_str(",ProvisioningRequest=true"),
            None => setup.flags.push("--feature-gates=ProvisioningRequest=true".to_owned()),
        }
        for number in 0..dice.0.usize(1..=3) {
            let name = format!("gang{number}");
            let job =
                job(&name, dice.0.usize(1..=6), dice.one_of(&["300m", "1500m", "3"]), dice.0.u64(30..600));
            let job = if has_gpus && dice.percent(60) { claiming(job, 1) } else { job };
            let job = if dice.percent(30) { apart(job) } else { job };
            let parameters =
                [json!({}), json!({}), json!({"singleZone": "true"}), json!({"noRetry": "true"})];
            later.push(Action::Apply(queued(job, dice.one_of(&parameters))));
            later.extend(dice.percent(20).then(|| Action::Delete(Kind::Job, name.as_str().into())));
        }
    }
    if dice.percent(15) {
        let reserve = |dice: &mut Dice| {
            let (size, zone) =
                (dice.one_of(&[SMALL, LARGE, "Standard_D4s_v5"]).to_owned(), dice.0.u8(1..=3).to_string());
            Action::Azure(AzureFault::ReserveCapacity { size, count: dice.0.u16(..4), zone: Some(zone) })
        };
        first.extend([
            reserve(dice),
            Action::Patch(Kind::AzureNodeClass, "default".into(), using_reservations()),
        ]);
        later.extend([reserve(dice), reserve(dice)]);
        let dropped = json!({"spec": {"capacityReservation": null}});
        later
            .extend(dice.percent(25).then(|| Action::Patch(Kind::AzureNodeClass, "default".into(), dropped)));
    }
    (first, later)
}

pub fn add_gpu_sizes(setup: &mut Setup) {
    setup.sizes.extend(all_sizes().into_iter().filter(|size| [ONE_GPU, FOUR_GPUS].contains(&&*size.name)));
}
