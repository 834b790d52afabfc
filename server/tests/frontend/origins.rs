//! Web pages, and the names that a server answers to.

use baton_server::{AllowedHost, AllowedOrigin, ApiKey, Keys, Options, Origins};
use serde_json::Value;

use crate::rig::*;

const PAGE: &str = "https://chat.test";
const CALLS: [&str; 10] = [
    "POST /drain",
    "GET /flush_cache",
    "POST /generate",
    "GET /status",
    "GET /health",
    "GET /metrics",
    "GET /internal/status",
    "GET /nothing",
    "DELETE /generate",
    "OPTIONS /generate",
];

async fn server(pages: &[&str], hosts: &[&str], keys: Keys) -> Rig {
    let origins = Origins {
        pages: pages.iter().map(|page| page.parse().unwrap()).collect(),
        hosts: hosts.iter().map(|host| host.parse().unwrap()).collect(),
        own_name: "Node-1".into(),
    };
    Rig::start(card(), Box::new(|request| Ok(answer(request, &[]))), Options { origins, keys, ..Options::default() })
        .await
}

async fn send(rig: &Rig, call: &str, headers: &[(&str, &str)]) -> reqwest::Response {
    let (method, route) = call.split_once(' ').unwrap();
    let request = rig.client.request(method.parse().unwrap(), rig.url.clone() + route).body(r#"{"text": "a"}"#);
    headers.iter().fold(request, |request, &(name, value)| request.header(name, value)).send().await.unwrap()
}

#[tokio::test]
async fn a_foreign_page_or_name_reaches_no_route_and_is_told_the_flag() {
    let rig = server(&[PAGE], &["llm.test", "*.corp.test"], Keys::default()).await;
    let pages =
        ["https://other.test", "null", "http://chat.test", "https://chat.test.other.test", "http://localhost:3"];
    let sites = ["cross-site", "same-site"].map(|site| vec![("sec-fetch-site", site)]);
    let pages = pages.map(|page| vec![("origin", page), ("access-control-request-method", "POST")]);
    let names =
        ["other.test:30000", "localhost.other.test", "127.0.0.1.other.test", "xcorp.test", "a.llm.test", "a@[::1]"];
    // A page whose name has been turned to this server is of the same origin.
    let names = names.map(|name| vec![("host", name), ("sec-fetch-site", "same-origin")]);
    for (cases, flag) in [(&pages[..], "--cors-allowed-origins"), (&sites, "--cors-"), (&names, "--allowed-hosts")] {
        for (headers, call) in cases.iter().flat_map(|headers| CALLS.map(|call| (headers, call))) {
            let response = send(&rig, call, headers).await;
            assert_eq!(response.status(), 403, "{call} with {headers:?}");
            assert!(!response.headers().contains_key("access-control-allow-origin"));
            let error = response.json::<Value>().await.unwrap()["error"].take();
            assert!(error["message"].as_str().unwrap().contains(flag), "{error}");
        }
    }
    let image = [("user-agent", "Mozilla/5.0 (X11; Linux x86_64)"), ("accept-language", "en")];
    assert_eq!(send(&rig, "GET /flush_cache", &image).await.status(), 403);
    assert_eq!(send(&rig, "GET /metrics", &image).await.status(), 200);
    assert!(rig.seen().is_empty());
}

#[tokio::test]
async fn programs_and_listed_names_are_let_in() {
    let rig = server(&[], &["llm.test:443", "*.corp.test"], Keys::default()).await;
    let names =
        ["localhost", "LocalHost.:1", "a.localhost", "[::1]:1", "0.0.0.0:1", "node-1", "LLM.test", "a.b.corp.test:1"];
    let others = [
        // Node's fetch, PowerShell, an address that the user has typed, and a page of the proxy in front.
        vec![("sec-fetch-mode", "cors"), ("accept-language", "*"), ("user-agent", "node")],
        vec![("user-agent", "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4")],
        vec![("sec-fetch-site", "none")],
        vec![("sec-fetch-site", "same-origin"), ("origin", "https://llm.test"), ("host", "llm.test")],
    ];
    for headers in names.map(|name| vec![("host", name)]).into_iter().chain(others) {
        assert_eq!(send(&rig, "GET /flush_cache", &headers).await.status(), 200, "{headers:?}");
    }
    let open = server(&["*"], &["*"], Keys::default()).await;
    assert_eq!(send(&open, "POST /generate", &[("origin", PAGE), ("host", "any.test")]).await.status(), 200);
}

#[tokio::test]
async fn an_allowed_page_passes_its_preflight_with_no_key_and_reads_every_reply() {
    let rig = server(&["HTTPS://Chat.test:443/"], &[], Keys { api: ApiKey::new("key"), ..Keys::default() }).await;
    let page = [("origin", PAGE), ("sec-fetch-site", "cross-site")];
    let asked = [("access-control-request-method", "POST"), ("access-control-request-headers", "authorization,x-a")];
    let preflight = send(&rig, "OPTIONS /generate", &[page, asked].concat()).await;
    assert_eq!(preflight.headers()["access-control-allow-headers"], "authorization,x-a");
    assert!(preflight.headers()["access-control-allow-methods"].to_str().unwrap().contains("POST"));
    let answered = send(&rig, "POST /generate", &[page[0], page[1], ("authorization", "Bearer key")]).await;
    for (response, status) in [(preflight, 204), (answered, 200), (send(&rig, "POST /generate", &page).await, 401)] {
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["access-control-allow-origin"], PAGE);
        assert_eq!(response.headers()["vary"], "origin");
    }
}

#[test]
fn a_value_that_could_never_match_is_refused() {
    for origin in ["", "null", "chat.test", "localhost:3000", "https://chat.test/app", "https://*.chat.test"] {
        assert!(origin.parse::<AllowedOrigin>().is_err(), "{origin}");
    }
    assert!(["vscode-webview://abc", "http://[::1]:3000"].iter().all(|origin| origin.parse::<AllowedOrigin>().is_ok()));
    for host in ["", "https://llm.test", "*llm.test", "a.*.test", "two words"] {
        assert!(host.parse::<AllowedHost>().is_err(), "{host}");
    }
}
