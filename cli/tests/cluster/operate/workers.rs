//! A router's `/workers`, and how two routers agree on it.

use serde_json::{Value, json};

use crate::harness::{Api, Process, baton, bits, eventually, prompt, sampled};
use crate::transfer_rig::transferred;

const ADMIN: &str = "the-operators-own-key";

async fn router(first_worker: &Process) -> Process {
    Process::listening(baton("route --port 0 --admin-api-key").args([ADMIN, "--decode", first_worker.url()])).await
}

async fn get(router: &Api, path: &str) -> Value {
    serde_json::from_str(&router.with_key(ADMIN).get(path).await.1).unwrap()
}

async fn delete(router: &Api, path: &str, key: &str) -> u16 {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    client.delete(format!("{}{path}", router.url())).bearer_auth(key).send().await.unwrap().status().as_u16()
}

/// Waits until a router lists just these workers, all healthy.
async fn until_listed(router: &Api, expected: &[(&Process, &str)]) {
    let lists_them = async || {
        let list = get(router, "/workers").await;
        let is_listed = |(worker, role): &(&Process, &str)| {
            let mut workers = list["workers"].as_array().unwrap().iter();
            workers.any(|it| it["url"] == worker.url() && it["worker_type"] == *role && it["is_healthy"] == true)
        };
        list["total"] == expected.len() && expected.iter().all(is_listed)
    };
    eventually("the router lists its workers", lists_them).await;
}

#[tokio::test]
async fn what_one_router_adds_and_removes_another_sees_and_so_does_a_new_one() {
    let (old, new, prefill) =
        tokio::join!(Process::worker("decode", ""), Process::worker("decode", ""), Process::worker("prefill", ""));
    let (first, second) = tokio::join!(router(&old), router(&old));
    until_listed(&first, &[(&old, "decode")]).await;
    for body in
        [json!({"url": new.url()}), json!({"url": prefill.url(), "worker_type": "prefill", "bootstrap_port": 1})]
    {
        let (status, reply) = first.with_key(ADMIN).post("/workers", &body).await;
        assert_eq!(status, 202, "{reply}");
        assert_eq!(get(&first, reply["location"].as_str().unwrap()).await["url"], body["url"]);
    }
    until_listed(&second, &[(&old, "decode"), (&new, "decode"), (&prefill, "prefill")]).await;
    let by_url = format!("/workers/{}", old.url().replace(':', "%3A").replace('/', "%2F"));
    assert_eq!(delete(&second, &by_url, ADMIN).await, 202);
    until_listed(&first, &[(&new, "decode"), (&prefill, "prefill")]).await;

    drop((first, second));
    let restarted = router(&old).await;
    until_listed(&restarted, &[(&new, "decode"), (&prefill, "prefill")]).await;
    let last_decode = format!("/workers/{}", new.url().replace(':', "%3A").replace('/', "%2F"));
    assert_eq!(delete(&restarted, &last_decode, ADMIN).await, 400);
    let body = sampled(&prompt(1, 50), 4);
    let reply = restarted.generate(&body).await;
    assert_eq!((transferred(&reply), &old.workers().await[0]["totals"]["output_tokens"]), (49, &json!(0)));
    assert_eq!(bits(&reply), bits(&old.generate(&body).await));
    assert_eq!(restarted.with_key(ADMIN).post("/workers", &json!({"url": old.url()})).await.0, 202);
    until_listed(&restarted, &[(&old, "decode"), (&new, "decode"), (&prefill, "prefill")]).await;
}

#[tokio::test]
async fn only_the_operator_sees_or_changes_the_list_and_a_bad_change_names_its_field() {
    let worker = Process::worker("decode", "").await;
    let (router, url) = (router(&worker).await, worker.url());
    until_listed(&router, &[(&worker, "decode")]).await;
    let path = format!("/workers/{}", get(&router, "/workers").await["workers"][0]["id"].as_str().unwrap());
    assert_eq!([router.get("/workers").await.0, router.get(&path).await.0], [401; 2]);
    assert_eq!(
        [router.post("/workers", &json!({"url": url})).await.0, delete(&router, &path, "other").await],
        [401; 2]
    );
    for (body, field) in [
        (json!({}), "url"),
        (json!({"url": "no scheme"}), "url"),
        (json!({"url": url.replace("http://", "http://name:password@")}), "url"),
        (json!({"url": format!("{url}/{}", "a".repeat(300))}), "url"),
        (json!({"url": url, "worker_type": "encode"}), "worker_type"),
        (json!({"url": url, "worker_type": "prefill"}), "worker_type"),
        (json!({"url": url, "priority": 9}), "priority"),
    ] {
        let (status, reply) = router.with_key(ADMIN).post("/workers", &body).await;
        assert!(status == 400 && reply["error"].to_string().contains(field), "{body}: {reply}");
    }
    assert_eq!([delete(&router, "/workers/nobody", ADMIN).await, delete(&router, &path, ADMIN).await], [404, 400]);
    assert_eq!(worker.get("/workers").await.0, 404);
    until_listed(&router, &[(&worker, "decode")]).await;
}
