//! A hub on loopback with one repository. Like the real one, it redirects weights to storage on another origin.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use baton_checkpoint::Hub;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::folder::{A, B, TOKENIZER, config, safetensors};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "the-token";

#[derive(Default)]
pub struct Repo {
    pub files: BTreeMap<&'static str, Vec<u8>>,
    /// Answer everything with this status and error code.
    pub refusal: Option<(StatusCode, &'static str)>,
    /// Answer so many calls for a file with this status and no error code.
    pub hiccups: Option<(&'static str, usize, StatusCode)>,
    /// The `Retry-After` of those, in seconds.
    pub retry_after: u32,
    /// Storage breaks each connection after this many bytes.
    pub cut_after: Option<usize>,
    pub corrupt: bool,
    pub ignore_ranges: bool,
    pub etag: Option<&'static str>,
    pub hub_requests: usize,
    /// The headers of each request to storage.
    pub storage_requests: Vec<HeaderMap>,
    storage_url: String,
}

impl Repo {
    fn hiccup(&mut self, file: &str) -> Option<Response> {
        let (_, left, status) = self.hiccups.as_mut().filter(|(name, left, _)| *name == file && *left > 0)?;
        *left -= 1;
        Some((*status, [("retry-after", self.retry_after.to_string())]).into_response())
    }

    /// Counts a call to the hub, and gives its answer if it fails.
    fn turn_away(&mut self, revision: &str, file: &str, headers: &HeaderMap) -> Option<Response> {
        self.hub_requests += 1;
        self.hiccup(file).or_else(|| match self.refusal {
            Some((status, code)) => Some(refuse(status, code)),
            None if headers.get("authorization").is_none_or(|given| *given != format!("Bearer {TOKEN}")) => {
                Some(refuse(StatusCode::UNAUTHORIZED, "GatedRepo"))
            }
            None if ["main", "refs/pr/1", COMMIT].contains(&revision) => None,
            None => Some(refuse(StatusCode::NOT_FOUND, "RevisionNotFound")),
        })
    }
}

type Shared = Arc<Mutex<Repo>>;

pub struct MockHub {
    pub hub: Hub,
    repo: Shared,
    _cache: TempDir,
}

impl MockHub {
    /// Serves `owner/model` at the revisions `main` and `refs/pr/1`, to holders of [`TOKEN`].
    pub async fn start() -> MockHub {
        let files = BTreeMap::from([
            ("config.json", config(json!({})).into()),
            ("tokenizer.json", TOKENIZER.into()),
            ("chat_template.jinja", "template".into()),
            ("model.safetensors", safetensors(&[A, B])),
            ("README.md", "not needed".into()),
        ]);
        let repo = Shared::new(Mutex::new(Repo { files, ..Repo::default() }));
        let storage_url = serve(Router::new().route("/{*file}", get(storage)).with_state(repo.clone())).await;
        repo.lock().unwrap().storage_url = storage_url;
        let routes = Router::new()
            .route("/owner/model/resolve/{revision}/{*file}", get(resolve))
            .route("/api/models/owner/model/revision/{revision}", get(list));
        let cache = TempDir::new().unwrap();
        let hub = Hub {
            endpoint: serve(routes.with_state(repo.clone())).await,
            cache: cache.path().to_owned(),
            token: Some(TOKEN.to_owned()),
            offline: false,
            timeout: Duration::from_secs(60),
            check_config: |_| Ok(()),
        };
        MockHub { hub, repo, _cache: cache }
    }

    pub fn repo(&self) -> MutexGuard<'_, Repo> {
        self.repo.lock().unwrap()
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

async fn serve(routes: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    url
}

fn refuse(status: StatusCode, code: &str) -> Response {
    (status, [("x-error-code", code), ("x-repo-commit", COMMIT), ("retry-after", "0")]).into_response()
}

async fn list(State(repo): State<Shared>, Path(revision): Path<String>, headers: HeaderMap) -> Response {
    let mut repo = repo.lock().unwrap();
    let siblings = Vec::from_iter(repo.files.keys().map(|file| json!({"rfilename": file})));
    let listing = json!({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).to_string();
    repo.turn_away(&revision, "", &headers).unwrap_or(listing.into_response())
}

async fn resolve(
    State(repo): State<Shared>,
    Path((revision, file)): Path<(String, String)>,
    headers: HeaderMap,
) -> Response {
    let mut repo = repo.lock().unwrap();
    if let Some(response) = repo.turn_away(&revision, &file, &headers) {
        return response;
    }
    let Some(bytes) = repo.files.get(file.as_str()) else { return refuse(StatusCode::NOT_FOUND, "EntryNotFound") };
    let commit = ("x-repo-commit", COMMIT.to_owned());
    if !file.ends_with(".safetensors") && !file.ends_with(".gguf") {
        let etag = format!("W/\"{}\"", repo.etag.unwrap_or(&sha256(bytes)[..40]));
        return ([commit, ("etag", etag)], bytes.clone()).into_response();
    }
    let location = ("location", format!("{}/{file}", repo.storage_url));
    let (etag, size) = (format!("\"{}\"", sha256(bytes)), bytes.len().to_string());
    (StatusCode::FOUND, [commit, location, ("x-linked-etag", etag), ("x-linked-size", size)]).into_response()
}

async fn storage(State(repo): State<Shared>, Path(file): Path<String>, method: Method, headers: HeaderMap) -> Response {
    assert_eq!(method, Method::GET);
    let mut repo = repo.lock().unwrap();
    let mut bytes = repo.files[file.as_str()].clone();
    *bytes.last_mut().unwrap() ^= u8::from(repo.corrupt);
    let range = headers.get("range").filter(|_| !repo.ignore_ranges).map(|range| range.to_str().unwrap());
    let from: usize = range.map_or(0, |range| range["bytes=".len()..range.len() - 1].parse().unwrap());
    repo.storage_requests.push(headers);

    let status = if from == 0 { StatusCode::OK } else { StatusCode::PARTIAL_CONTENT };
    let content_range = format!("bytes {from}-{}/{}", bytes.len() - 1, bytes.len());
    let end = repo.cut_after.map_or(bytes.len(), |count| bytes.len().min(from + count));
    let mut chunks = vec![Ok(bytes[from..end].to_vec())];
    if end < bytes.len() {
        chunks.push(Err(io::Error::other("cut")));
    }
    // Yielding lets the server flush what came before the cut.
    let body = stream::iter(chunks).then(|chunk| async {
        tokio::task::yield_now().await;
        chunk
    });
    (status, [("content-range", content_range)], Body::from_stream(body)).into_response()
}
