//! Tenants share no page in any tier, and nothing that Baton writes holds their secrets.

use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Api, Process, baton, bits, eventually, fixture, prompt, sampled, with};
use crate::hints_rig::{SMALL_L1, TestNamespace, control, held, hinted, push_out_of_l1, served, until_held};

const ACME: &str = "sk-test-acme-0000000001";
const ACME_TOO: &str = "sk-test-acme-0000000002";
const GLOBEX: &str = "sk-test-globex-00000001";
const ADMIN: &str = "the-key-of-the-operator";
/// The salt that acme's requests have inside the cluster, before their own.
const ACME_SALT: &str = "\u{1f}baton-tenant\u{1f}acme\u{1f}";

fn flag(name: &str, path: &Path) -> String {
    format!("--{name} {}", shlex::try_quote(path.to_str().unwrap()).unwrap())
}

fn tenants() -> String {
    flag("tenants", &fixture("tenants-v1.txt"))
}

fn all_tiers(store: &Path) -> String {
    format!("{SMALL_L1} {} --hicache-storage-prefetch-policy wait_complete", flag("hicache-storage", store))
}

#[tokio::test]
async fn in_each_tier_and_on_a_peer_a_prompt_is_found_under_its_own_salt_alone() {
    let store = tempfile::tempdir().unwrap();
    let (worker, peer) =
        (Process::worker("decode", &all_tiers(store.path())).await, Process::worker("decode", "").await);
    let owner = TestNamespace("salt-A", "");
    for (tier, name) in ["L1", "L2", "L3", "a peer"].into_iter().enumerate() {
        let document = prompt(tier as u32, 300);
        let cold = if name == "a peer" { &peer } else { &worker }.generate(&owner.body(&document)).await;
        if name != "a peer" {
            until_held(&worker, &owner.body(&document), [288; 3]).await;
        }
        match name {
            "L2" => push_out_of_l1(&worker).await,
            "L3" => worker.flush().await,
            _ => {}
        }
        for (space, tokens) in [(TestNamespace("salt-B", ""), 0), (TestNamespace::NONE, 0), (owner, 288)] {
            let mut body = space.body(&document);
            if name == "a peer" {
                let ids = [owner.default_ids(&document), space.default_ids(&document)].concat();
                body = hinted(&body, &control(&peer).await, &ids);
            }
            let reply = worker.generate(&body).await;
            let expected = std::array::from_fn(|other| if other == tier { tokens } else { 0 });
            assert_eq!((served(&reply), bits(&reply)), (expected, bits(&cold)), "{space:?} in {name}");
        }
    }
    worker.assert_clean().await;
}

/// The cached tokens of a long text, of which `topic` is the start, on a route that generates.
async fn hits(client: &Api, route: &str, topic: &str, salt: &str) -> u64 {
    let text = format!("{topic}: {}", "all work and no play ".repeat(8));
    let body = match route {
        "/generate" => json!({"text": text, "sampling_params": {"max_new_tokens": 1}}),
        "/v1/completions" => json!({"prompt": text, "max_tokens": 1}),
        _ => json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1}),
    };
    let reply = client.ask(route, &with(body, json!({"cache_salt": salt}))).await;
    let openai = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
    openai.or(reply["meta_info"]["cached_tokens"].as_u64()).unwrap()
}

#[tokio::test]
async fn the_key_and_not_the_salt_decides_the_tenant_on_every_route_and_port() {
    let cluster = Process::up(&format!("{} --admin-api-key {ADMIN}", tenants())).await;
    let status = cluster.with_key(ADMIN);
    let (prefill, decode) = (status.worker_api("prefill").await, status.worker_api("decode").await);
    for port in [&*cluster, &prefill, &decode] {
        for route in ["/generate", "/v1/completions", "/v1/chat/completions"] {
            status.flush().await;
            assert_eq!(port.post(route, &json!({})).await.0, 401);
            assert_eq!(port.with_key("sk-test-acme-0000000000").post(route, &json!({})).await.0, 401);
            assert_eq!(hits(&port.with_key(ACME), route, "plans", "salt-A").await, 0);
            for salt in ["salt-A", "", &format!("{ACME_SALT}salt-A")] {
                assert_eq!(hits(&port.with_key(GLOBEX), route, "plans", salt).await, 0, "{route} {salt:?}");
            }
            assert_eq!(hits(&port.with_key(ACME), route, "plans", "salt-B").await, 0);
            assert!(hits(&port.with_key(ACME_TOO), route, "plans", "salt-A").await >= 64, "{route}");
        }
    }
    status.assert_clean().await;
}

#[tokio::test]
async fn a_tenant_with_anothers_hint_gets_no_token_and_causes_no_transfer() {
    let (holder, fresh) = (Process::worker("decode", &tenants()).await, Process::worker("decode", &tenants()).await);
    let (acme, globex, document) = (fresh.with_key(ACME), fresh.with_key(GLOBEX), prompt(1, 1000));
    let cold = holder.with_key(ACME).generate(&sampled(&document, 4)).await;
    let ids = TestNamespace(ACME_SALT, "").default_ids(&document);
    let body = hinted(&sampled(&document, 4), &control(&holder.with_key(ACME)).await, &ids);
    for salt in ["", ACME_SALT] {
        let reply = globex.generate(&with(body.clone(), json!({"cache_salt": salt}))).await;
        assert_eq!((served(&reply), bits(&reply)), ([0; 4], bits(&cold)));
    }
    assert_eq!(acme.metric("decode", "baton_handoff_bytes_total").await, 0);
    let reply = acme.generate(&body).await;
    assert_eq!((served(&reply), bits(&reply)), ([0, 0, 0, 992], bits(&cold)));
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[tokio::test]
async fn a_store_serves_a_tenant_under_a_new_key_and_shows_no_secret_to_anybody_else() {
    let (store, settings) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (salt, extra_key, new_key) = ("a-secret-salt", "a-secret-extra-key", "a-secret-key-after-rotation");
    let body = TestNamespace(salt, extra_key).body(&prompt(1, 300));
    let tiers = all_tiers(store.path()) + " --log-level trace";

    let first = Process::up(&format!("{tiers} {}", tenants())).await;
    let cold = first.with_key(ACME).generate(&body).await;
    until_held(&first.with_key(ACME), &body, [288; 3]).await;
    assert_eq!(first.with_key(new_key).post("/generate", &body).await.0, 401);
    let mut written = first.get("/metrics").await.1;
    for role in ["prefill", "decode"] {
        written += &first.with_key(ACME).worker_api(role).await.get("/metrics").await.1;
    }
    written += &first.with_key(ACME).get("/status").await.1;
    first.wait_for_log("request ended").await;
    written += &first.log();
    assert!(written.contains("baton_http_unauthorized_total 1"));
    drop(first);

    let open = Process::worker("decode", &tiers).await;
    assert_eq!(served(&open.generate(&body).await), [0; 4]);
    let forged = with(body.clone(), json!({"cache_salt": format!("{ACME_SALT}{salt}")}));
    for route in ["/generate", "/probe"] {
        let (status, reply) = open.post(route, &forged).await;
        assert_eq!((status, &reply["error"]["param"]), (400, &json!("cache_salt")));
        written += &reply.to_string();
    }

    let rotated = settings.path().join("tenants");
    std::fs::write(&rotated, format!("globex {GLOBEX}\nacme {new_key}\n")).unwrap();
    let second = Process::worker("decode", &format!("{tiers} {}", flag("tenants", &rotated))).await;
    assert_eq!(second.with_key(ACME).post("/generate", &body).await.0, 401);
    assert_eq!(held(&second.with_key(GLOBEX), &body).await, [0; 3]);
    let reply = second.with_key(new_key).generate(&body).await;
    assert_eq!((served(&reply), bits(&reply)), ([0, 0, 288, 0], bits(&cold)));

    written += &(open.log() + &second.log());
    drop((open, second));
    let stored = files(store.path());
    assert!(!stored.is_empty());
    for path in stored {
        written += &path.strip_prefix(store.path()).unwrap().to_string_lossy();
        written += &String::from_utf8_lossy(&std::fs::read(path).unwrap());
    }
    for secret in [salt, extra_key, new_key, ACME, GLOBEX, "baton-tenant"] {
        assert!(!written.contains(secret), "{secret} was written");
    }
}

/// The tokens that a cluster computes, in both roles, to give `client` one token after each of 30 prompts.
async fn cost(client: &Api, first_seed: u32) -> u64 {
    let computed = async || {
        client.metric("prefill", "baton_computed_tokens_total").await
            + client.metric("decode", "baton_computed_tokens_total").await
    };
    let before = computed().await;
    for seed in first_seed..first_seed + 30 {
        client.generate(&sampled(&prompt(seed, 70), 1)).await;
    }
    computed().await - before
}

#[tokio::test]
async fn a_prompt_costs_a_tenant_the_same_whether_or_not_another_has_sent_it() {
    let cluster = Process::up(&tenants()).await;
    let (acme, globex) = (cluster.with_key(ACME), cluster.with_key(GLOBEX));
    assert_eq!(cost(&acme, 0).await, 30 * 70);
    assert_eq!([cost(&globex, 0).await, cost(&globex, 100).await], [30 * 70; 2]);
    assert_eq!(cost(&acme, 0).await, 30 * 6);

    // Arriving together, where a scheduler could let one request wait for another's pages.
    let before = acme.metric("prefill", "baton_computed_tokens_total").await;
    let together = (200..230).flat_map(|seed| [(&acme, seed), (&globex, seed)]);
    let replies = join_all(together.map(async |(client, seed)| client.generate(&sampled(&prompt(seed, 70), 1)).await));
    assert!(replies.await.iter().all(|reply| served(reply) == [0; 4]));
    assert_eq!(acme.metric("prefill", "baton_computed_tokens_total").await - before, 60 * 69);

    // While the other's answers are being written. Those add to what decode computes, but not to what prefill does.
    let long =
        with(sampled(&[], 1900), json!({"input_ids": (300..330).map(|seed| prompt(seed, 70)).collect::<Value>()}));
    let answers = acme.open_stream("/generate", &with(long, json!({"return_logprob": false}))).await;
    let prefilled = async || acme.metric("prefill", "baton_computed_tokens_total").await;
    eventually("all 30 are past prefill", async || prefilled().await == before + 90 * 69).await;
    let replies = join_all((300..330).map(async |seed| globex.generate(&sampled(&prompt(seed, 70), 1)).await)).await;
    assert!(replies.iter().all(|reply| served(reply) == [0; 4] && reply["meta_info"]["transferred_tokens"] == 69));
    assert_eq!(prefilled().await, before + 120 * 69);
    assert!(acme.workers().await[1]["requests"].as_u64().unwrap() >= 30, "the first tenant's had ended");
    drop(answers);
    acme.assert_clean().await;
}

#[tokio::test]
async fn commands_take_a_key_and_a_router_guards_its_own_port() {
    let worker = Process::worker("decode", &tenants()).await;
    let router = Process::start(&mut baton(&format!("route --port 0 --decode {} {}", worker.url(), tenants()))).await;
    for command in ["status", "chat --max-tokens 2 Hello", "probe Hello"] {
        let run = |key| baton(command).args(["--url", router.url()]).env("BATON_API_KEY", key).output();
        for key in ["", "not-a-known-key"] {
            let output = run(key).unwrap();
            let said = String::from_utf8(output.stderr).unwrap();
            assert!(!output.status.success() && said.contains("401") && said.contains("--api-key"), "{said}");
        }
        assert!(run(ACME).unwrap().status.success(), "{command}");
        router.command(&format!("{command} --api-key {GLOBEX}"));
    }
}

#[test]
fn a_bad_file_stops_the_start_and_names_the_line_but_not_the_key() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), format!("acme {ACME}\n\nglobex {ACME}\n")).unwrap();
    for command in ["up", "prefill", "decode"] {
        let said =
            Process::refusal(&format!("{command} --port 0 {}", flag("tenants", file.path())), &fixture("tiny-llama3"));
        assert!(said.contains("line 3: the key is given twice") && !said.contains(ACME), "{said}");
    }
}
