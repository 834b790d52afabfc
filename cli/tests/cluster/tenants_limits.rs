//! Tenants' limits across routers, and fairness and priorities on real processes.

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{Api, Process, baton, bits, eventually, prompt, sampled, with};
use crate::hints_rig::served;

const ACME: &str = "sk-test-acme-0000000001";
const GLOBEX: &str = "sk-test-globex-00000001";

fn tenants(limits: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("acme {ACME}\nglobex {GLOBEX}\n{limits}")).unwrap();
    file
}

#[tokio::test]
async fn two_routers_keep_one_limit_which_outlives_either_and_any_one_worker() {
    // A token drains in a quarter of a second, so the 60 tokens of a request take far longer than the test.
    let file = tenants("acme limits tokens-per-minute=240");
    let flag = format!("--tenants {}", file.path().display());
    let mut workers = join_all([(); 3].map(|()| Process::worker("decode", &flag))).await;
    let router = async |workers: &[Process]| {
        let urls: String = workers.iter().map(|worker| format!(" --decode {}", worker.url())).collect();
        let router = Process::start(&mut baton(&format!("route --port 0 {flag}{urls}"))).await;
        router.with_key(GLOBEX).wait_for_workers().await;
        router
    };
    let ask = async |router: &Api, key, tokens| {
        router.with_key(key).post("/generate", &sampled(&prompt(1, tokens), 0)).await.0
    };
    let (first, second) = (router(&workers).await, router(&workers).await);
    for (router, status) in [&first, &second].repeat(3).into_iter().zip([200, 200, 200, 200, 429, 429]) {
        assert_eq!((ask(router, ACME, 60).await, ask(router, GLOBEX, 60).await), (status, 200));
    }
    drop((first, workers.remove(0)));
    assert_eq!((ask(&second, ACME, 240).await, ask(&second, GLOBEX, 240).await), (429, 200));
    assert_eq!(ask(&*router(&workers).await, ACME, 240).await, 429);
}

#[tokio::test]
async fn a_flood_neither_holds_another_tenant_up_nor_takes_its_prefix_nor_changes_a_bit() {
    let file = tenants("");
    let flags = format!("--tenants {} --max-running-requests 2 --max-total-tokens 4096", file.path().display());
    let cluster = Process::up(&flags).await;
    let (acme, globex, body) = (cluster.with_key(ACME), cluster.with_key(GLOBEX), sampled(&prompt(0, 200), 4));
    let cold = globex.generate(&body).await;
    let flood = Vec::from_iter((1..=12).map(|seed| sampled(&prompt(seed, 500), 600)));
    let quiet = async {
        let decode = async || globex.workers().await.remove(1);
        eventually("the flood has been through the pool", async || {
            decode().await["totals"]["output_tokens"].as_u64() > Some(2400)
        })
        .await;
        let warm = globex.generate(&body).await;
        assert_eq!((served(&warm)[0], bits(&warm)), (192, bits(&cold)));
        assert!(decode().await["requests"].as_u64() > Some(2), "it waited for the flood");
    };
    let (replies, ()) = tokio::join!(join_all(flood.iter().map(|body| acme.generate(body))), quiet);
    for (body, reply) in flood.iter().zip(&replies).skip(4).take(4) {
        assert_eq!(bits(&acme.generate(body).await), bits(reply));
    }
    acme.assert_clean().await;
}

#[tokio::test]
async fn an_urgent_request_preempts_and_the_other_goes_on_with_the_same_bits() {
    let cluster = Process::up("--enable-priority-scheduling --max-running-requests 1").await;
    let (slow, urgent) = (sampled(&prompt(1, 50), 1500), with(sampled(&prompt(2, 50), 2), json!({"priority": 11})));
    let overtake = async {
        eventually("the first generates", async || cluster.workers().await[1]["totals"]["output_tokens"] != 0).await;
        cluster.generate(&urgent).await
    };
    let (preempted, _) = tokio::join!(cluster.generate(&slow), overtake);
    assert_eq!(cluster.metric("decode", "baton_preemptions_total").await, 1);
    assert_eq!(bits(&preempted), bits(&cluster.generate(&slow).await));
    let (status, reply) = Process::up("").await.post("/generate", &urgent).await;
    assert_eq!((status, &reply["error"]["param"]), (400, &json!("priority")));
}
