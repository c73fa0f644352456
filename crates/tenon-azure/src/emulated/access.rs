//! Roles, deny assignments and policies.

use tenon_api::Choice;
use tenon_sandbox::{Action, Switch};

use super::*;
use crate::{
    AzureNodeClass,
    catalog::{Reaction, list_sizes, reaction_to},
    doctor::Outcome,
};

fn aks_class(azure: &Azure, plugin: &str) -> AzureNodeClass {
    let identity = azure.arm.scope.in_group("Microsoft.ManagedIdentity/userAssignedIdentities/kubelet");
    let aks =
        json!({"networkPlugin": plugin, "kubeletIdentity": {"resourceID": identity, "clientID": CLIENT_ID}});
    let spec = json!({"vnetSubnetID": azure.subnet(), "bootstrap": {"mode": "AKS", "aks": aks}});
    AzureNodeClass::new("aks", serde_json::from_value(spec).unwrap())
}

#[tokio::test(start_paused = true)]
async fn only_the_overlay_needs_to_read_the_vnet() {
    let azure = Azure::new();
    azure.inject(Fault::Withhold { actions: vec![Action::ReadVnet] });
    for (plugin, expected) in [("NodeSubnet", None), ("None", None), ("Overlay", Some("SubnetUnreadable"))] {
        let checks = azure.resolver().check(&aks_class(&azure, plugin), &Default::default(), false).await;
        let (_, failure) = checks.outcomes.iter().find(|(kind, _)| *kind == "SubnetsReady").unwrap();
        assert_eq!(failure.as_ref().map(|failure| failure.reason.as_deref().unwrap()), expected, "{plugin}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_policy_on_sizes_rules_out_all_that_it_does_not_allow() {
    const REFUSED: &str = "Standard_D2as_v5";
    let azure = Azure::new();
    azure.inject(Fault::SizePolicy { sizes: vec!["standard_d4s_v5".into(), "Standard_E2s_v5".into()] });
    let vm = json!({"properties": {"hardwareProfile": {"vmSize": REFUSED}}});
    let error = azure.put(Kind::Vm, "a", &vm).await.err().unwrap();

    let sizes = list_sizes(&azure.arm).await.unwrap();
    let choice =
        Choice { instance_type: REFUSED.into(), zone: "eastus-1".into(), capacity_type: "spot".into() };
    let sku = sizes.iter().find(|sku| sku.name == REFUSED).unwrap();
    let reaction = reaction_to(error.refusal().unwrap(), sku, &choice, &azure.options);
    let Reaction::Avoid(avoided, _) = reaction else { panic!("{reaction:?}") };
    let avoided = avoided.among(sizes.iter()).unwrap();
    let left = sizes.iter().filter(|sku| !avoided.contain(&sku.name, "eastus-2", "on-demand"));
    assert_eq!(left.map(|sku| &sku.name).collect::<Vec<_>>(), ["Standard_D4s_v5", "Standard_E2s_v5"]);
}

#[tokio::test(start_paused = true)]
async fn doctor_names_each_right_that_a_launch_would_lack() {
    let azure = Azure::new();
    let (resolver, classes) = (azure.resolver(), [aks_class(&azure, "Overlay")]);
    let complaints = async || {
        let mut findings = crate::doctor::check(&resolver, &classes).await;
        findings.retain(|finding| finding.check.starts_with("azure-") && finding.outcome != Outcome::Ok);
        findings
    };
    assert!(complaints().await.is_empty());

    for (action, role) in
        [(Action::JoinSubnet, "Network Contributor"), (Action::AssignIdentity, "Managed Identity Operator")]
    {
        azure.inject(Fault::Withhold { actions: vec![action] });
        let [finding] = &complaints().await[..] else { panic!("{action:?}") };
        assert_eq!((finding.check.as_str(), finding.outcome), ("azure-access", Outcome::Failed));
        assert!(finding.fix.as_ref().unwrap().contains(role), "{finding:?}");
        assert_eq!(azure.put_nic("a").await.is_err(), action == Action::JoinSubnet);
    }

    azure.inject(Fault::Withhold { actions: Vec::new() });
    azure.inject(Fault::LockGroup { state: Switch::On });
    assert_eq!(
        complaints().await.iter().map(|finding| &finding.check).collect::<Vec<_>>(),
        ["azure-lockdown"]
    );
    assert!(azure.put_nic("a").await.is_err());
}
