//! `tenon agent`, with the chart's rights, against the emulator and a faulty endpoint. Needs helm.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};
use tenon_api::Notice;
use tenon_sandbox::{EventKind, Fault};

use crate::harness::{
    Cluster, TENON, node_name,
    objects::*,
    tools::{Background, outcome},
    wait_for, wait_until,
};

/// The sandbox only plays the DaemonSet's pods, so each test starts the agents that it needs.
fn install(cluster: &Cluster) {
    let mut helm = Command::new("helm");
    helm.args(["template", "tenon", "config/chart", "--kube-version=1.34.0", "--namespace=default"])
        .args(["--show-only=templates/agent.yaml", crate::install::REQUIRED])
        .arg("--set=agent.enabled=true,agent.metadataEndpoint=http://127.0.0.1:1");
    cluster.create(&serde_saphyr::from_multiple::<Value>(&outcome(&mut helm).unwrap()).unwrap());
}

/// Signs in as the agent of this node, as a pod's token does.
fn kubeconfig(cluster: &Cluster, node: &str) -> PathBuf {
    let token =
        cluster.run(&format!("create token tenon-agent --bound-object-kind=Node --bound-object-name={node}"));
    let mut config: Value = serde_json::from_str(&cluster.run("config view --raw -o json")).unwrap();
    config["users"][0]["user"] = json!({"token": token.trim()});
    let file = cluster.dir().join(format!("{node}.kubeconfig"));
    fs::write(&file, config.to_string()).unwrap();
    file
}

fn log_of(cluster: &Cluster, node: &str) -> PathBuf {
    cluster.dir().join(format!("{node}.log"))
}

fn start(cluster: &Cluster, node: &str, endpoint: &str) -> Background {
    let mut agent = Command::new(TENON);
    agent.args(["agent", "--metadata-timeout=2s", "--node-name", node, "--metadata-endpoint", endpoint]);
    Background::start(agent.env("KUBECONFIG", kubeconfig(cluster, node)), &log_of(cluster, node))
}

async fn condition(cluster: &Cluster, node: &str) -> Value {
    let nodes = cluster.nodes().await;
    let status = json!(nodes.iter().find(|it| it.name_any() == node).unwrap().status);
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    conditions.find(|it| it["type"] == Notice::CONDITION).cloned().unwrap_or_default()
}

async fn wait_for_reason(cluster: &Cluster, node: &str, reason: &str) -> Value {
    wait_for(reason, async || {
        let found = condition(cluster, node).await;
        if found["reason"] == reason {
            Ok(found)
        } else {
            Err(fs::read_to_string(log_of(cluster, node)).unwrap().lines().last().map(str::len))
        }
    })
    .await
}

/// Sends every request the bytes in `reply`, and holds the connection until the client ends it.
fn serve(reply: Arc<Mutex<String>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            for _ in BufReader::new(&stream).lines().map_while(Result::ok).filter(String::is_empty) {
                let reply = reply.lock().unwrap().clone();
                // The agent hangs up on a reply that is too long.
                let _ = (&stream).write_all(reply.as_bytes());
            }
        }
    });
    url
}

#[tokio::test]
async fn it_may_set_one_condition_of_its_own_node_and_a_bad_reply_changes_nothing() {
    let cluster = Cluster::with(&["--no-controller"], &[]).await;
    cluster.create(&["own", "other"].map(|name| foreign_node(name, &format!("test://{name}"), "2")));
    install(&cluster);
    let config = kubeconfig(&cluster, "own");
    let patch = |node: &str, patch: &Value| {
        let mut kubectl = cluster.kubectl();
        kubectl.arg("--kubeconfig").arg(&config);
        let path = format!("node/{node}");
        outcome(kubectl.args([
            "patch",
            &path,
            "--subresource=status",
            "--dry-run=server",
            "-p",
            &patch.to_string(),
        ]))
    };
    // kubectl reads a node before it patches it. The agent does not.
    cluster.run("create clusterrole reader --verb=get --resource=nodes,nodes/status");
    cluster.run("create clusterrolebinding reader --clusterrole=reader --serviceaccount=default:tenon-agent");
    let setting = |kind: &str| json!({"status": {"conditions": [{"type": kind, "status": "False"}]}});
    wait_until("the policy to hold", async || {
        patch("other", &setting(Notice::CONDITION)).is_err_and(|it| it.contains("the Node that it runs on"))
    })
    .await;
    let label = json!({"metadata": {"labels": {"team": "a"}}});
    for change in [setting("Ready"), label, json!({"status": {"capacity": {"cpu": "99"}}})] {
        let refusal = patch("own", &change).unwrap_err();
        assert!(refusal.contains("may only set the condition"), "{change}: {refusal}");
    }
    cluster.run("delete clusterrolebinding reader");

    let whole = |body: &str| format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let event =
        json!({"EventType": "Reboot", "Resources": ["own"], "NotBefore": "Sat, 01 Aug 2026 05:41:02 GMT"});
    let reply = Arc::new(Mutex::new(whole(&json!({"Events": [event]}).to_string())));
    let _agent = start(&cluster, "own", &serve(reply.clone()));
    let reported = wait_for_reason(&cluster, "own", "Reboot").await;
    const NONE: &str = r#"{"Events": []}"#;
    for (bad, cause) in [
        (whole(r#"{"Events": ["#), "the reply cannot be read"),
        (whole(&format!("{NONE}{}", " ".repeat(1 << 20))), "the reply is longer than"),
        (whole(NONE).trim_end_matches('}').to_owned(), "timed out"),
        (whole(NONE).replace("200 OK", "500 Oops"), "the answer is 500"),
    ] {
        *reply.lock().unwrap() = bad;
        wait_until(cause, async || fs::read_to_string(log_of(&cluster, "own")).unwrap().contains(cause))
            .await;
        assert_eq!(condition(&cluster, "own").await, reported, "{cause}");
    }
    *reply.lock().unwrap() = whole(NONE);
    assert_eq!(wait_for_reason(&cluster, "own", "NoEvent").await["status"], "False");
}

/// Gives notice to half of a spot pool, and prints how long Tenon took.
async fn preempt_half(nodes: usize, notice: Duration) {
    let cluster = Cluster::with(&[], &["--batch-idle-duration=1s"]).await;
    let spot = with_capacity_types(pool("default", &[]), &["spot"]);
    cluster.create(&[spot, apart(deployment("web", nodes, "1", "1Gi"))]);
    let pods = cluster.wait_for_pods("web", nodes).await;
    cluster.wait_for_claims(nodes).await;
    install(&cluster);
    let doomed = &pods[..nodes / 2];
    let vms: Vec<_> = doomed.iter().map(|pod| node_name(pod).unwrap().to_owned()).collect();
    let azure = &cluster.info().environment["AZURE_RESOURCE_MANAGER_ENDPOINT"];
    let _agents: Vec<_> = vms.iter().map(|vm| start(&cluster, vm, &format!("{azure}/vms/{vm}"))).collect();
    for vm in &vms {
        wait_for_reason(&cluster, vm, "NoEvent").await;
    }
    assert_eq!(cluster.vms_bought().await, nodes, "the agent's pods made nodes drift");

    let given = Timestamp::now();
    cluster.fault(Fault::ScheduleEvent { kind: EventKind::Preempt, vms: vms.clone(), notice }).await;
    wait_until("the pods to be told to stop", async || {
        let is_old = |uid| doomed.iter().any(|pod| pod.uid() == uid);
        !cluster
            .pods("web")
            .await
            .iter()
            .any(|pod| is_old(pod.uid()) && pod.metadata.deletion_timestamp.is_none())
    })
    .await;
    let stopped = Timestamp::now().duration_since(given).unsigned_abs();
    assert!(stopped < notice, "the last pod was told to stop after {stopped:?}");
    cluster.wait_for_pods("web", nodes).await;
    cluster.wait_for_claims(nodes).await;
    let requests = cluster.requests().await.unwrap();
    let first =
        requests.iter().find(|it| it.is_vm_put() && it.time > given).unwrap().time.duration_since(given);
    println!(
        "First replacement requested after {:.1} s, last pod told to stop after {:.1} s",
        first.as_secs_f64(),
        stopped.as_secs_f64()
    );
    let events = cluster.events("SpotInterrupted").await;
    assert_eq!(
        events.iter().filter(|event| event.starts_with("NodeClaim/")).count(),
        vms.len(),
        "{events:#?}"
    );
    assert_eq!(cluster.vms_bought().await, nodes + vms.len());
    cluster.assert_no_errors_logged();
}

#[tokio::test]
async fn a_notice_from_the_emulator_empties_its_node() {
    preempt_half(4, Duration::from_mins(10)).await;
}

#[tokio::test]
#[ignore = "hack/soak runs it"]
async fn half_of_forty_spot_nodes_are_emptied_within_their_notice() {
    preempt_half(40, Duration::from_secs(30)).await;
}
