//! Polling, throttling and retries.

use std::io::Write as _;

use tokio::time::Instant;

use super::*;
use crate::catalog::Prices;

#[tokio::test(start_paused = true)]
async fn the_end_of_an_operation_is_seen_long_before_its_retry_after() {
    let azure = Azure::new();
    for (takes, seen_within) in [(100, 300), (2_000, 2_100), (11_000, 16_000), (600_000, 605_000)] {
        azure.operations_take(Duration::from_millis(takes));
        azure.put_nic("a").await.unwrap();
        let began = Instant::now();
        azure.delete_nic("a").await.finish(&azure.arm).await.unwrap();
        assert!(
            (takes..=seen_within).contains(&(began.elapsed().as_millis() as u64)),
            "{:?}",
            began.elapsed()
        );
    }
    assert!(
        azure.emulator.requests().iter().all(|request| request.status != 429),
        "polls keep to Azure's limit"
    );
}

#[tokio::test(start_paused = true)]
async fn the_polls_of_a_burst_leave_room_for_other_reads() {
    let azure = Azure::new();
    azure.operations_take(Duration::from_mins(1));
    let mut deletions = Vec::new();
    for name in (0..150).map(|number| format!("nic-{number}")) {
        azure.put_nic(&name).await.unwrap();
        deletions.push(azure.delete_nic(&name).await.finish(&azure.arm));
    }
    let other_read = async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        let began = Instant::now();
        azure.arm.get::<Value>(&azure.subnet()).await.unwrap();
        began.elapsed()
    };
    let (ended, waited) = tokio::join!(futures::future::try_join_all(deletions), other_read);
    assert_eq!((ended.unwrap().len(), waited), (150, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn one_busy_nic_holds_no_other_write() {
    let azure = Azure::new();
    azure.operations_take(Duration::from_mins(1));
    azure.put_nic("busy").await.unwrap();
    azure.delete_nic("busy").await;
    assert!(matches!(azure.put_nic("busy").await, Err(ArmError::Throttled(_))));

    let began = Instant::now();
    azure.put_nic("other").await.unwrap();
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_refused_page_of_prices_is_asked_for_again_when_azure_says() {
    let azure = Azure::new();
    let fetch = || Prices::fetch(&azure.arm, azure.options.prices().unwrap());
    let (whole, pages) = (fetch().await.unwrap(), azure.emulator.requests().len());

    azure.call.pages_to_refuse.store(2, Relaxed);
    let began = Instant::now();
    assert!(fetch().await.unwrap() == whole);
    assert_eq!((began.elapsed().as_secs(), azure.emulator.requests().len()), (14, pages * 2));

    azure.call.pages_to_refuse.store(usize::MAX, Relaxed);
    assert!(fetch().await.is_err(), "a part of the list is no list");
}

#[tokio::test]
async fn replies_are_asked_for_compressed() {
    let reply = async |headers: http::HeaderMap| {
        let mut body = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        body.write_all(headers.get("accept-encoding").map_or(b"", |accepted| accepted.as_bytes())).unwrap();
        ([("content-encoding", "gzip")], body.finish().unwrap())
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(reply)).into_future());

    let options = Options::from_flags([format!("--azure-resource-manager-endpoint={url}")]).unwrap();
    let request = Request::get(url).body(Bytes::new()).unwrap();
    assert_eq!(crate::arm::network(&options).unwrap().send(request).await.unwrap().body(), "gzip");
}
