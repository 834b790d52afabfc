//! A reply names the seed and the weights that made it, and those give it again.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{Process, bits, prompt, sampled, tiny_altered, with};

fn seeded(body: &Value, seed: &Value, samples: u32) -> Value {
    with(body.clone(), json!({"sampling_params": {"sampling_seed": seed, "n": samples}}))
}

#[tokio::test]
async fn every_sample_is_replayed_from_its_reported_seed_on_another_server_with_its_fingerprint() {
    let (cluster, unified) = tokio::join!(Process::up(""), Process::worker("decode", "--page-size 4 --tp-size 2"));
    let body = with(sampled(&prompt(1, 40), 12), json!({"rid": "drawn"}));
    let samples = cluster.generate(&seeded(&body, &Value::Null, 3)).await;
    let (first, fingerprint) = (&samples[0]["meta_info"]["seed"], &samples[0]["meta_info"]["system_fingerprint"]);
    assert!(first.as_u64().unwrap() < 1 << 53 && bits(&samples[0]) != bits(&samples[1]));
    let account =
        serde_json::from_str::<Value>(&cluster.get("/explain?id=drawn").await.1).unwrap()["prompts"][0].take();
    assert_eq!((&account["seed"], &account["system_fingerprint"]), (first, fingerprint));
    assert_eq!(&unified.workers().await[0]["system_fingerprint"], fingerprint);
    let together = unified.generate(&seeded(&body, first, 3)).await;
    for (index, sample) in samples.as_array().unwrap().iter().enumerate() {
        let alone = unified.generate(&seeded(&body, &sample["meta_info"]["seed"], 1)).await;
        assert_eq!([bits(&alone), bits(&together[index])], [bits(sample), bits(sample)]);
    }

    let openai = json!({"prompt": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 12});
    for route in ["/v1/chat/completions", "/v1/completions"] {
        let reply = cluster.ask(route, &openai).await;
        let again = with(openai.clone(), json!({"seed": reply["choices"][0]["seed"]}));
        assert_eq!(unified.ask(route, &again).await["choices"], reply["choices"]);
        let events = cluster.stream(route, &with(again, json!({"stream_options": {"include_usage": true}}))).await;
        assert_eq!(events[0]["choices"][0]["seed"], reply["choices"][0]["seed"]);
        assert!(events.iter().chain([&reply]).all(|it| it["system_fingerprint"] == *fingerprint));
    }
}

#[tokio::test]
async fn in_a_rolling_upgrade_each_reply_is_from_one_set_of_weights_and_names_it() {
    let (altered, name) = (tiny_altered(), "--served-model-name one");
    let (old, new) = tokio::join!(Process::worker("decode", name), Process::serving("decode", altered.path(), name));
    let router = Process::router(&[], &[&old, &new]).await;
    let batch = |seed| with(sampled(&[], 8), json!({"input_ids": [prompt(seed, 30), prompt(seed + 100, 30)]}));
    let mut workers = BTreeMap::new();
    for worker in [&old, &new] {
        workers.insert(worker.workers().await[0]["system_fingerprint"].to_string(), (worker, 0));
    }
    assert_eq!(workers.len(), 2);
    for seed in 0..6 {
        let reply = router.generate(&batch(seed)).await;
        let (worker, replies) = workers.get_mut(&reply[0]["meta_info"]["system_fingerprint"].to_string()).unwrap();
        *replies += 1;
        let expected = worker.generate(&batch(seed)).await;
        for index in 0..2 {
            assert_eq!(
                reply[index]["meta_info"]["system_fingerprint"],
                expected[index]["meta_info"]["system_fingerprint"]
            );
            assert_eq!(bits(&reply[index]), bits(&expected[index]));
        }
    }
    assert!(workers.values().all(|&(_, replies)| replies > 0));
}
