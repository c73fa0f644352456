//! `tenon setup aks`, and its script against a fake `az`.

use std::{env, fs, process::Command};

use serde_json::{Value, json};

use crate::{
    cli::{Folder, Run, assert_has},
    harness::{
        objects::With,
        tools::{files, read, root},
    },
};

/// What `az aks show` would print if the sandbox were an AKS cluster, with Cilium and a managed VNet.
pub fn aks_show() -> Value {
    serde_json::from_str(&read("crates/tenon-azure-report/src/aks/cluster.json")).unwrap()
}

/// A folder in which `tenon setup aks` has run, with these flags.
pub fn set_up(cluster: &Value, flags: &str) -> Folder {
    let folder = Folder::with(&[("stdin", &cluster.to_string()), ("az/calls", "")]);
    folder.tenon(&format!("setup aks --cluster - {flags}")).text(0);
    folder
}

/// Runs the script in `out`, with arguments.
pub fn run_script(folder: &Folder, out: &str, arguments: &[&str]) -> Run {
    let path =
        format!("{}:{}", root().join("crates/tenon/tests/e2e/fake_az").display(), env::var("PATH").unwrap());
    let mut script = Command::new(folder.path().join(out).join("identity.sh"));
    script
        .args(arguments)
        .current_dir(folder.path())
        .env("PATH", path)
        .env("FAKE_AZ", folder.path().join("az"));
    script.output().unwrap().into()
}

/// The calls of `az` since this was last asked that change something, each as its arguments.
fn changes(folder: &Folder) -> Vec<Vec<String>> {
    let calls = folder.read("az/calls");
    folder.write("az/calls", "");
    let changing = calls.lines().filter(|call| call.contains("\tcreate\t") || call.contains("\tupdate\t"));
    changing.map(|call| call.split('\t').map(str::to_owned).collect()).collect()
}

fn commands(calls: &[Vec<String>]) -> Vec<String> {
    calls.iter().map(|call| call[..2].join(" ")).collect()
}

fn azure_values(folder: &Folder, file: &str) -> Value {
    serde_saphyr::from_str::<Value>(&folder.read(file)).unwrap()["azure"].take()
}

#[test]
fn the_script_resumes_after_a_failure_and_repeats_no_change() {
    let folder = set_up(&aks_show(), "--out aks");
    let script = || run_script(&folder, "aks", &[]);
    for (obstacle, complaint, made) in
        [("az/no-vnet", "aks-subnet", 0), ("az/not-owner", "AuthorizationFailed", 3)]
    {
        folder.write(obstacle, "");
        let run = script();
        run.text(1);
        assert_has(run.stderr, complaint);
        assert_eq!(changes(&folder).len(), made);
        assert!(!folder.path().join("aks/identity-values.yaml").exists());
        fs::remove_file(folder.path().join(obstacle)).unwrap();
    }

    script().text(0);
    let (credential, role) = ("identity federated-credential", "role assignment");
    assert_eq!(commands(&changes(&folder)), [credential, role, role, role]);
    let written = folder.read("aks/identity-values.yaml");
    assert_eq!(
        azure_values(&folder, "aks/identity-values.yaml")["clientID"],
        "22222222-2222-2222-2222-222222222222"
    );

    let count = || files(&folder.path().join("aks")).len();
    script().text(0);
    assert_eq!((commands(&changes(&folder)), count()), (vec![credential.to_owned()], 5));

    folder.write("aks/identity-values.yaml", "edited");
    script().text(0);
    assert_eq!(folder.read("aks/identity-values.yaml"), written);
    assert!(files(&folder.path().join("aks")).iter().any(|file| fs::read(file).unwrap() == b"edited"));
}

#[test]
fn the_script_turns_the_oidc_issuer_on_only_when_told_to() {
    let cluster = aks_show().with("oidcIssuerProfile", json!({"enabled": false, "issuerUrl": null}));
    let folder = set_up(&cluster, "--out aks --namespace nodes");
    run_script(&folder, "aks", &[]).text(1);
    assert_eq!(changes(&folder).len(), 0);

    run_script(&folder, "aks", &["--enable-oidc-issuer"]).text(0);
    let calls = changes(&folder);
    assert_eq!(commands(&calls)[..3], ["aks update", "identity create", "identity federated-credential"]);
    for argument in
        ["--issuer=https://issuer.example.com/enabled/", "--subject=system:serviceaccount:nodes:tenon"]
    {
        assert!(calls[2].contains(&argument.to_owned()), "{calls:?}");
    }
    run_script(&folder, "aks", &["--enable-oidc-issuer"]).text(0);
    assert_eq!(commands(&changes(&folder)), ["identity federated-credential"]);
}

#[test]
fn values_from_the_file_stay_text_in_the_script_and_the_yaml() {
    for odd in [r#"-a'; touch ran; '$(touch ran)`touch ran`"$HOME" * ! & \"#, "roles=() {{ é }}: #no"] {
        let mut cluster = aks_show().with("name", json!(odd)).with("nodeResourceGroup", json!(odd));
        for field in ["/id", "/identityProfile/kubeletidentity/resourceId", "/oidcIssuerProfile/issuerUrl"] {
            let value = cluster.pointer_mut(field).unwrap();
            let text = value.as_str().unwrap();
            *value = json!(text.replace("/clusters/", &format!("/{odd}/")) + odd);
        }
        let folder = set_up(&cluster, "--out aks");
        run_script(&folder, "aks", &[]).text(0);
        assert!(!files(folder.path()).iter().any(|file| file.ends_with("ran")));

        let arguments = changes(&folder).concat();
        let group = format!("/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/{odd}");
        let identity = cluster["identityProfile"]["kubeletidentity"]["resourceId"].as_str().unwrap();
        for expected in [
            format!("--resource-group={odd}"),
            format!("--name=tenon-{odd}"),
            format!("--issuer={}", cluster["oidcIssuerProfile"]["issuerUrl"].as_str().unwrap()),
            format!("--scope={group}"),
            format!("--scope={identity}"),
        ] {
            assert!(arguments.contains(&expected), "{expected} is not in {arguments:?}");
        }
        assert_eq!(azure_values(&folder, "aks/values.yaml")["resourceGroup"], odd);
        assert_has(azure_values(&folder, "aks/identity-values.yaml")["subnetID"].as_str().unwrap(), &group);
    }
}

#[test]
fn a_refusal_writes_nothing_and_only_force_overwrites() {
    let automatic = aks_show().with("sku.name", json!("Automatic")).to_string();
    let folder = Folder::with(&[("automatic.json", &automatic), ("base.json", &aks_show().to_string())]);
    let refused = folder.tenon("setup aks --cluster automatic.json --out aks");
    assert_eq!(refused.text(1), "");
    assert_has(refused.stderr, "sku.name");
    assert!(!folder.path().join("aks").exists());

    folder.write("aks/pool.yaml", "edited");
    assert_has(folder.tenon("setup aks --cluster base.json --out aks").error(), "pool.yaml");
    folder.tenon("setup aks --cluster base.json --out aks --force").text(0);
    assert_has(folder.read("aks/pool.yaml"), "kind: NodePool");
}
