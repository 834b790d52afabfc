//! The hub's HTTP protocol: what a file is, and its bytes.

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, LOCATION, RANGE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url, redirect};
use serde::Deserialize;

use super::cache::is_commit;
use super::{Hub, progress, retry};
use crate::card::CONFIG;
use crate::error::{CheckpointError, Result};
use crate::tokenizer::TOKENIZER;
use crate::weights::is_plain_name;

const MAX_REDIRECTS: usize = 10;
/// What messages call a repository's listing.
const LISTING: &str = "the list of files";
const MAX_LISTING_BYTES: usize = 16 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A file as the hub describes it.
pub(super) struct RemoteFile {
    pub(super) name: String,
    pub(super) commit: String,
    /// Names the blob. For a large file it is the SHA-256 of the bytes.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

/// What the hub says of a file.
pub(super) enum Lookup {
    Found(RemoteFile),
    /// The hub itself says that this commit lacks the file, which will never change.
    Absent,
    /// A 404 that does not say why, as mirrors and proxies give.
    NotFound,
}

/// Talks to the hub about one repository.
pub(super) struct HubClient {
    pub(super) repo: String,
    http: reqwest::Client,
    endpoint: Url,
    token: Option<String>,
}

impl HubClient {
    pub(super) fn new(hub: &Hub, repo: &str) -> Result<HubClient> {
        let failed = |problem| CheckpointError::BadDownload { what: repo.to_owned(), problem };
        let endpoint = Url::parse(&hub.endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint.ok_or_else(|| failed(format!("HF_ENDPOINT {:?} is not an HTTP URL", hub.endpoint)))?;
        // This fails only if a provider is installed already.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(hub.timeout);
        let host = endpoint.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| failed(root_cause(&error)))?;
        Ok(HubClient { repo: repo.to_owned(), http, endpoint, token: hub.token.clone() })
    }

    /// The commit that `revision` means now.
    pub(super) async fn resolve(&self, revision: &str) -> Result<String> {
        let response = self.send(Method::HEAD, revision, CONFIG, 0).await?;
        match header(&response, "x-error-code") {
            Some("EntryNotFound") => return Err(self.missing(CONFIG)),
            _ => self.check_revision(&response, revision, CONFIG)?,
        }
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        commit.map(str::to_owned).ok_or_else(|| self.bad(CONFIG, "the answer names no commit; is HF_ENDPOINT a hub?"))
    }

    /// The commit that `revision` means now, and the paths of its files.
    pub(super) async fn list(&self, revision: &str) -> Result<(String, Vec<String>)> {
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        let path = ["api", "models"].into_iter().chain(self.repo.split('/')).chain(["revision", revision]);
        let (mut response, mut body) = (self.send_to(Method::GET, self.url(path), LISTING, 0).await?, Vec::new());
        self.check_revision(&response, revision, LISTING)?;
        while let Some(chunk) = response.chunk().await.map_err(|error| self.network(LISTING, root_cause(&error)))? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_LISTING_BYTES {
                return Err(self.bad(LISTING, format!("it is longer than {MAX_LISTING_BYTES} bytes")));
            }
        }
        let listing = serde_json::from_slice(&body).ok().filter(|listing: &Listing| is_commit(&listing.sha));
        let listing = listing.ok_or_else(|| self.bad(LISTING, "the answer names no commit; is HF_ENDPOINT a hub?"))?;
        Ok((listing.sha, listing.siblings.into_iter().map(|sibling| sibling.rfilename).collect()))
    }

    pub(super) async fn describe(&self, commit: &str, file: &str) -> Result<Lookup> {
        let response = self.send(Method::HEAD, commit, file, 0).await?;
        if response.status() == StatusCode::NOT_FOUND {
            match (header(&response, "x-error-code"), header(&response, "x-repo-commit")) {
                (Some("EntryNotFound"), Some(named)) if named == commit => return Ok(Lookup::Absent),
                (Some("EntryNotFound") | None, _) => return Ok(Lookup::NotFound),
                _ => {}
            }
        }
        self.check_status(&response, file)?;
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|it| is_plain_name(it));
        let etag = etag.ok_or_else(|| self.bad(file, "the answer has no usable ETag"))?.to_owned();
        // A redirect's own length is not the file's.
        let length = header(&response, CONTENT_LENGTH.as_str()).filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        Ok(Lookup::Found(RemoteFile { name: file.to_owned(), commit: commit.to_owned(), etag, size }))
    }

    /// The file's bytes, and the offset that they start at: `from`, or 0 if the server cannot resume there.
    pub(super) async fn get(&self, remote: &RemoteFile, from: u64) -> Result<(Response, u64)> {
        if from > 0 {
            let response = self.send(Method::GET, &remote.commit, &remote.name, from).await?;
            let range = header(&response, "content-range").unwrap_or_default();
            match response.status() {
                StatusCode::OK => return Ok((response, 0)),
                StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {from}-")) => {
                    return Ok((response, from));
                }
                StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {}
                _ => self.check_status(&response, &remote.name)?,
            }
        }
        let response = self.send(Method::GET, &remote.commit, &remote.name, 0).await?;
        self.check_status(&response, &remote.name)?;
        match response.status() {
            StatusCode::OK => Ok((response, 0)),
            status => Err(self.bad(&remote.name, format!("the server answered {status}"))),
        }
    }

    async fn send(&self, method: Method, revision: &str, file: &str, from: u64) -> Result<Response> {
        let url = self.url(self.repo.split('/').chain(["resolve", revision]).chain(file.split('/')));
        self.send_to(method, url, file, from).await
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// Follows redirects by hand, for two reasons: the token must stay with the hub, and a large file is described
    /// by the hub's redirect to its storage, so `HEAD` stops there.
    async fn send_to(&self, method: Method, mut url: Url, file: &str, from: u64) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            if from > 0 {
                request = request.header(RANGE, format!("bytes={from}-"));
            }
            let response = self.send_with_retries(request, file).await?;
            let describes_file = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            if !response.status().is_redirection() || describes_file {
                return Ok(response);
            }
            let next = header(&response, LOCATION.as_str()).and_then(|location| url.join(location).ok());
            let next = next.filter(|next| next.scheme() == "https" || next.scheme() == url.scheme());
            url = next.ok_or_else(|| self.bad(file, "the server redirects to a bad or insecure address"))?;
        }
        Err(self.bad(file, "too many redirects"))
    }

    async fn send_with_retries(&self, request: RequestBuilder, file: &str) -> Result<Response> {
        let mut retries = 0;
        loop {
            // Only a request with a bad header, such as a token with a line break, cannot be cloned.
            let copy = request.try_clone().ok_or_else(|| self.bad(file, "HF_TOKEN cannot be sent in a header"))?;
            let outcome = copy.send().await;
            let Some(pause) = retry::pause(&outcome, retries) else {
                return outcome.map_err(|error| self.network(file, root_cause(&error)));
            };
            if let Some(status) = outcome.ok().map(|response| response.status()).filter(|_| pause.as_secs() > 0) {
                progress::print_line(format_args!(
                    "{} answered {status}; trying again in {} s",
                    self.hub(),
                    pause.as_secs()
                ));
            }
            tokio::time::sleep(pause).await;
            retries += 1;
        }
    }

    fn check_revision(&self, response: &Response, revision: &str, file: &str) -> Result<()> {
        if header(response, "x-error-code") == Some("RevisionNotFound") {
            let (repo, revision) = (self.repo.clone(), revision.to_owned());
            return Err(CheckpointError::UnknownRevision { repo, revision, hub: self.hub() });
        }
        self.check_status(response, file)
    }

    fn check_status(&self, response: &Response, file: &str) -> Result<()> {
        let (repo, status) = (self.repo.clone(), response.status());
        match (status.as_u16(), header(response, "x-error-code")) {
            (200..=399, _) => Ok(()),
            (403, _) | (_, Some("GatedRepo")) => Err(CheckpointError::Gated { repo, hub: self.hub() }),
            (401 | 404, _) => Err(CheckpointError::UnknownRepo { repo, hub: self.hub() }),
            _ if retry::is_transient(status) => Err(self.network(file, format!("the server answered {status}"))),
            _ => Err(self.bad(file, format!("the server answered {status}"))),
        }
    }

    /// The endpoint for messages, without any password that it holds.
    fn hub(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    pub(super) fn missing(&self, file: &str) -> CheckpointError {
        if [CONFIG, TOKENIZER].contains(&file) && self.repo.to_lowercase().contains("gguf") {
            return CheckpointError::NoQuant(self.repo.clone());
        }
        CheckpointError::MissingFile { place: self.repo.clone(), file: file.to_owned() }
    }

    /// An error that a later attempt may not meet.
    pub(super) fn network(&self, file: &str, cause: String) -> CheckpointError {
        CheckpointError::Network { what: format!("{file} of {} from {}", self.repo, self.hub()), cause }
    }

    pub(super) fn bad(&self, file: &str, problem: impl Into<String>) -> CheckpointError {
        let what = format!("{file} of {} from {}", self.repo, self.hub());
        CheckpointError::BadDownload { what, problem: problem.into() }
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The innermost error. The outer ones only repeat the URL, which for storage is signed and long.
pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
