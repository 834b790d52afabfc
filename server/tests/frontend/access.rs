//! Who may use which route.

use baton_server::{ApiKey, Keys, LinkError, Options, WorkerClient};

use crate::rig::*;

const API: &str = "sk-123";
const TENANT: &str = "a-key-of-some-tenant";
const ADMIN: &str = "the-key-of-the-operator";

/// The routes, by the permission that they need: `G` generate, `L` inspect, `O` abort one's own, `T` flush, `X`
/// operate.
const ROUTES: [(char, &str); 8] = [
    (
        'G',
        "POST /v1/chat/completions, POST /v1/completions, POST /generate, PUT /generate, POST /probe, GET /v1/models",
    ),
    ('G', "POST /v1/responses, POST /v1/responses/input_tokens"),
    ('G', "POST /v1/messages, POST /v1/messages/count_tokens, GET /v1/models/tiny"),
    ('G', "POST /tokenize, POST /v1/tokenize, POST /detokenize, POST /v1/detokenize"),
    ('L', "GET /status, GET /explain, GET /server_info, GET /get_server_info, GET /model_info, GET /get_model_info"),
    ('O', "POST /abort_request"),
    ('T', "GET /flush_cache, POST /flush_cache"),
    ('X', "POST /verify, POST /drain, POST /pd_role_switch"),
];

fn keys(known: &[&str]) -> Keys {
    let [api, admin] = [API, ADMIN].map(|key| ApiKey::new(key).filter(|_| known.contains(&key)));
    Keys { api, admin, tenants: known.contains(&TENANT).then(|| tenants(&[("a", TENANT)])) }
}

async fn server(known: &[&str]) -> Rig {
    Rig::start(card(), Box::new(|_| Ok(Vec::new())), Options { keys: keys(known), ..Options::default() }).await
}

#[tokio::test]
async fn a_worker_serves_only_a_router_that_asks_for_every_kind_of_key_that_it_does() {
    for (worker, router, lacking) in [
        (&[][..], &[API, TENANT, ADMIN][..], None),
        (&[API], &[TENANT], None),
        (&[API], &[], Some("--api-key")),
        (&[API], &[ADMIN], Some("--api-key")),
        (&[TENANT], &[API, ADMIN], Some("--tenants")),
        (&[TENANT, ADMIN], &[TENANT], Some("--admin-api-key")),
    ] {
        let rig = server(worker).await;
        let link =
            WorkerClient::new(&rig.url.parse().unwrap(), LINK_TOKEN, TEST_TIMEOUT).unwrap().with_keys(&keys(router));
        for error in [link.generate(&Default::default(), None).await.err(), link.flush_cache().await.err()] {
            match (error, lacking) {
                (None, None) => {}
                (Some(LinkError::Forbidden(why)), Some(flag)) if why.contains(flag) => assert!(rig.seen().is_empty()),
                other => panic!("{router:?} before {worker:?}: {other:?}"),
            }
        }
    }
}

#[tokio::test]
async fn each_key_opens_its_own_routes_and_no_others() {
    // The keys that the server has, and the rights of a caller with: none, a wrong one, API, TENANT and ADMIN.
    for (known, rights) in [
        (&[][..], ["GLOTX"; 5]),
        (&[API], ["", "", "GLOT", "", ""]),
        (&[TENANT], ["", "", "", "GLO", ""]),
        (&[ADMIN], ["GL", "GL", "GL", "GL", "GLOTX"]),
        (&[API, TENANT], ["", "", "GLO", "GLO", ""]),
        (&[API, ADMIN], ["", "", "GL", "", "LOTX"]),
        (&[TENANT, ADMIN], ["", "", "", "GLO", "LOTX"]),
        (&[API, TENANT, ADMIN], ["", "", "GL", "GLO", "LOTX"]),
    ] {
        let rig = server(known).await;
        for (key, rights) in [None, Some("sk-1234"), Some(API), Some(TENANT), Some(ADMIN)].into_iter().zip(rights) {
            let status = async |call: &str| {
                let (method, route) = call.split_once(' ').unwrap();
                let request = rig.client.request(method.parse().unwrap(), rig.url.clone() + route).body("{}");
                key.into_iter().fold(request, |request, key| request.bearer_auth(key)).send().await.unwrap().status()
            };
            for (right, call) in ROUTES.iter().flat_map(|(right, calls)| calls.split(", ").map(move |it| (right, it))) {
                let status = status(call).await.as_u16();
                assert!(![404, 405].contains(&status), "{call}");
                assert_eq!(status != 401, rights.contains(*right), "{call} with {key:?}, on a server with {known:?}");
            }
            for open in ["GET /health", "GET /health_generate", "GET /metrics", "GET /get_load", "GET /v1/loads"] {
                assert_eq!(status(open).await, 200, "{open}");
            }
            assert_eq!(status("GET /internal/status").await, 401);
        }
    }
}

#[test]
fn a_key_is_any_word_that_a_header_can_carry() {
    assert!(["x", "p@ss:w0rd!", &"k".repeat(512)].iter().all(|key| ApiKey::new(key).is_some()));
    assert!(["", "two words", "clé", "a\nb", &"k".repeat(513)].iter().all(|key| ApiKey::new(key).is_none()));
}
