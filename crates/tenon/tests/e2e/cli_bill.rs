//! Commitments, retail prices, `tenon cost`, and the pages of `-o html`.

use serde_json::{Value, json};
use tenon_sandbox::{Emulator, EmulatorOptions};

use crate::cli::{Folder, assert_has, each, workload};

fn reservation(size: &str, count: u32) -> String {
    let spec = json!({"reservedInstances": {"size": size, "count": count, "hourlyAmount": 0.2}});
    json!({"apiVersion": "tenon.dev/v1alpha1", "kind": "Commitment", "metadata": {"name": "ours"}, "spec": spec})
        .to_string()
}

/// A large Node that no pool made, and a pod for each namespace, team and CPU request.
fn dump(pods: &[(&str, &str, u32)]) -> Folder {
    let labels =
        json!({"node.kubernetes.io/instance-type": "large", "topology.kubernetes.io/zone": "eastus-1"});
    let node = json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "n", "labels": labels},
        "status": {"allocatable": {"cpu": 8, "pods": 110}},
    });
    let pods = pods.iter().enumerate().map(|(at, (namespace, team, cpu))| {
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": format!("p{at}"), "namespace": namespace, "labels": {"team": team}},
            "spec": {"nodeName": "n", "containers": [{"name": "c", "resources": {"requests": {"cpu": cpu}}}]},
        })
    });
    Folder::with(&[("dump.json", &pods.chain([node]).collect::<Value>().to_string())])
}

#[test]
fn a_plan_fills_a_reservation_and_adds_only_the_rest_to_the_bill() {
    let web = workload("Deployment", "web", "replicas: 3", "2");
    let folder = Folder::with(&[("web.yaml", &web), ("ours.json", &reservation("small", 2))]);
    let plan = |files: &str| folder.tenon(&format!("plan --catalog catalog.json -o json -f {files}")).json(0);

    let without = plan("web.yaml");
    assert_eq!((&without["hourlyCost"], &without["addedBill"]), (&json!(0.3), &json!(0.3)));
    let with = plan("web.yaml ours.json");
    assert_eq!(each(&with["nodeClaims"], "instanceType"), json!(["small", "small", "small"]));
    assert_eq!((&with["hourlyCost"], &with["addedBill"]), (&json!(0.3), &json!(0.1)));
    assert_eq!(with["commitments"], json!([{"name": "ours", "usedPercent": 100.0}]));
}

#[test]
fn the_groups_and_the_idle_part_add_up_to_the_bill() {
    let folder = dump(&[("shop", "a", 4), ("shop", "b", 1), ("batch", "b", 1)]);
    let cost = |flags: &str| {
        folder.tenon(&format!("cost --catalog catalog.json -o json -f dump.json{flags}")).json(0)
    };

    let by_namespace = cost("");
    assert_eq!(each(&by_namespace["groups"], "name"), json!(["shop", "batch"]));
    assert_eq!(each(&by_namespace["groups"], "hourlyCost"), json!([0.1875, 0.0375]));
    assert_eq!((&by_namespace["hourlyCost"], &by_namespace["idleHourlyCost"]), (&json!(0.3), &json!(0.075)));
    assert_eq!(each(&cost(" --by label:team")["groups"], "hourlyCost"), json!([0.15, 0.075]));

    // Half of the reservation is unused, and so is a quarter of the node that has the other half.
    folder.write("ours.json", reservation("large", 2));
    let reserved = cost(" ours.json");
    assert_eq!((&reserved["hourlyCost"], &reserved["idleHourlyCost"]), (&json!(0.2), &json!(0.125)));
}

#[test]
fn names_stay_text_in_a_spreadsheet_and_on_a_page() {
    let folder = dump(&[("shop", "=1+1", 3), ("shop", "007", 2), ("shop", "<script>", 1)]);
    let cost = |format: &str| {
        folder.tenon(&format!("cost --catalog catalog.json -f dump.json --by label:team -o {format}"))
    };
    let csv = cost("csv");
    let names: Vec<_> = csv.text(0).lines().filter_map(|line| line.split(',').next()).collect();
    assert_eq!(names, ["name", "'=1+1", "'007", "'<script>", "(idle)"]);

    let page = cost("html");
    assert_has(page.text(0), "&lt;script&gt;");
    for loading in ["<script", "<link", "src=", "url(", "@import"] {
        assert!(!page.text(0).contains(loading), "{loading}");
    }
}

#[test]
fn imported_commitments_are_input_for_a_plan() {
    let reserved = |name: &str, location: &str, kind: &str| {
        let properties = json!({
            "displayName": name, "reservedResourceType": kind, "quantity": 5, "instanceFlexibility": "On",
            "provisioningState": "Succeeded", "expiryDateTime": "2099-01-01T00:00:00Z",
        });
        json!({"name": "1a2b3c4d-5e", "location": location, "sku": {"name": "Standard_D2ds_v5"}, "properties": properties})
    };
    let listing = json!({"value": [
        reserved("Web tier", "eastus", "VirtualMachines"),
        reserved("Far away", "westeurope", "VirtualMachines"),
        reserved("Database", "eastus", "SqlDatabases"),
    ]});
    let web = workload("Deployment", "web", "replicas: 1", "3");
    let folder = Folder::with(&[("listing.json", &listing.to_string()), ("web.yaml", &web)]);
    assert_has(folder.tenon("commitments import listing.json").error(), "--location");

    let imported = folder.tenon("commitments import listing.json --location eastus --share 50");
    assert_has(&imported.stderr, "skipped Database");
    folder.write("commitments.yaml", imported.text(0));
    let plan = folder.tenon("plan -f web.yaml commitments.yaml -o json").json(0);
    assert_eq!(each(&plan["nodeClaims"], "instanceType"), json!(["Standard_D4ds_v5"]));
    assert_eq!(plan["commitments"], json!([{"name": "web-tier-1a2b3c4d", "usedPercent": 100.0}]));
}

#[tokio::test(flavor = "multi_thread")]
async fn retail_prices_are_those_of_the_region_and_are_read_once() {
    let folder = Folder::with(&[("web.yaml", &workload("Deployment", "web", "replicas: 1", "1"))]);
    let sizes = serde_json::from_value(json!(tenon_azure::sizes::builtin())).unwrap();
    let azure = Emulator::start(folder.path(), EmulatorOptions::new(sizes)).await.unwrap();
    let retail =
        format!(" --retail-prices --prices-endpoint {}", azure.environment()["AZURE_PRICES_ENDPOINT"]);
    let plan =
        |flags: &str| folder.tenon(&format!("plan -f web.yaml -o json --location westeurope{flags}")).json(0);

    let built_in = plan("");
    assert_has(&built_in["warnings"], "not of westeurope");
    assert!(azure.requests().is_empty());

    let read = plan(&retail);
    assert!(read["hourlyCost"].as_f64() > built_in["hourlyCost"].as_f64());
    assert_eq!(read["warnings"], json!([]));
    assert_has(&read["notes"], "retail list prices of westeurope");

    let requests = azure.requests().len();
    assert_eq!(plan(&retail)["hourlyCost"], read["hourlyCost"]);
    assert_eq!(azure.requests().len(), requests);
}
