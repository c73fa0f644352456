//! Checks the offerings made of the four-size Resource SKUs reply that Azure/skewer keeps as test data.
//!
//! Usage: `cargo run -p tenon-azure --example sku_sample FILE`

use tenon_azure::offline::{CatalogInputs, catalog_of_reply};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: sku_sample FILE")?;
    let catalog = catalog_of_reply(&std::fs::read_to_string(path)?, &CatalogInputs::default(), "eastus")?;
    let describe = |size: &std::sync::Arc<tenon_planner::InstanceType>| {
        let zones = |kind: &str| {
            let offerings = size.offerings.iter().filter(|o| o.available && o.capacity_type() == kind);
            offerings.map(|offering| offering.zone().trim_start_matches("eastus-")).collect::<String>()
        };
        let (cpus, gpus) = (size.capacity.cpu / 1000, size.capacity.get("nvidia.com/gpu"));
        format!(
            "{} cpus={cpus} gpus={gpus} on-demand={} spot={}",
            size.name,
            zones("on-demand"),
            zones("spot")
        )
    };
    let found: Vec<_> = catalog.instance_types().iter().map(describe).collect();
    let expected = [
        "Standard_D13_v2_Promo cpus=8 gpus=0 on-demand= spot=",
        "Standard_D2_v2 cpus=2 gpus=0 on-demand=1230 spot=1230",
        "Standard_D4s_v3 cpus=4 gpus=0 on-demand=1230 spot=1230",
        "Standard_NV6 cpus=6 gpus=1 on-demand=0 spot=0",
    ];
    assert_eq!(found, expected);
    println!("{}", found.join("\n"));
    Ok(())
}
