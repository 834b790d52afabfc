//! CORS and `Host` checks, against cross-site requests and DNS rebinding. A browser lets any page send requests to a
//! server that only its user can reach. It also lets the page read the replies, if the page's own name is made to
//! resolve to that server. Other programs send no header that names a page, so only their `Host` is checked.

use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use reqwest::Url;

use crate::body;
use crate::error::ApiError;
use crate::fields::shorten;
use crate::peers::is_name;

const ANY: &str = "*";
const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
/// The one route that changes something on a GET, which SGLang's clients rely on.
const FLUSH_CACHE: &str = "/flush_cache";

/// One of `--cors-allowed-origins`, as a browser writes it in `Origin`, or `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllowedOrigin(String);

impl FromStr for AllowedOrigin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let origin = || {
            let url = Url::parse(text).ok().filter(|url| matches!(url.path(), "" | "/") && url.query().is_none())?;
            let host = url.host_str().filter(|host| !host.contains(ANY))?;
            Some(format!("{}://{host}{}", url.scheme(), url.port().map_or(String::new(), |port| format!(":{port}"))))
        };
        let origin = if text == ANY { Some(ANY.to_owned()) } else { origin() };
        origin.map(Self).ok_or("it must be * or an origin with no path, such as https://chat.example.com:8443")
    }
}

/// One of `--allowed-hosts`: a name, `*.` and a domain, or `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllowedHost(String);

impl FromStr for AllowedHost {
    type Err = &'static str;

    /// A port is dropped, because a name is allowed on any.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let host =
            host_of(text).filter(|it| it == ANY || is_address(it) || is_name(it.strip_prefix("*.").unwrap_or(it)));
        host.map(Self).ok_or("it must be a name such as llm.example.com, *.example.com, or *")
    }
}

impl AllowedHost {
    fn matches(&self, host: &str) -> bool {
        self.0.strip_prefix(ANY).map_or(self.0 == host, |suffix| host.ends_with(suffix))
    }
}

/// The host of `HOST[:PORT]`, in lower case and with no final dot.
fn host_of(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok().filter(|_| !authority.contains('@'))?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

fn is_address(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

/// The pages that may call a server, and the names that it answers to.
#[derive(Clone, Debug, Default)]
pub struct Origins {
    /// The origins that may call the server. If it is empty, no page may.
    pub pages: Vec<AllowedOrigin>,
    /// The names that are accepted beside addresses and `localhost`. If it is empty, a server that is not on loopback
    /// accepts any name.
    pub hosts: Vec<AllowedHost>,
    /// The machine's name, which is answered to as well.
    pub own_name: String,
}

/// Checks the `Host` and `Origin` of every request to one listener.
pub(crate) struct OriginGuard {
    pub origins: Origins,
    /// Whether the listener is on loopback.
    pub is_local: bool,
}

impl OriginGuard {
    /// Addresses and `localhost` are always accepted, because DNS rebinding cannot use them.
    fn answers_to(&self, authority: &str) -> bool {
        host_of(authority).is_some_and(|host| {
            let Origins { hosts, own_name, .. } = &self.origins;
            is_address(&host)
                || host.rsplit('.').next() == Some("localhost")
                || host.eq_ignore_ascii_case(own_name)
                || hosts.iter().any(|allowed| allowed.matches(&host))
        })
    }

    fn check_host(&self, headers: &HeaderMap) -> Result<(), String> {
        let is_checked = self.is_local || !self.origins.hosts.is_empty();
        match values(headers, header::HOST).find(|host| is_checked && !self.answers_to(host)) {
            None => Ok(()),
            Some(host) => Err(format!(
                "this server does not answer to the name {:?}; add it to --allowed-hosts, or have a reverse proxy send \
                 the server's own address as the Host header",
                shorten(host)
            )),
        }
    }

    fn check_page(&self, request: &Request) -> Result<(), String> {
        let headers = request.headers();
        let site = values(headers, FETCH_SITE).next();
        let is_listed = |origin: &str| self.origins.pages.iter().any(|page| page.0 == ANY || page.0 == origin);
        let advice = "add the page's origin to --cors-allowed-origins";
        match values(headers, header::ORIGIN).next() {
            // Baton serves no page, so one of the same origin is from the reverse proxy in front of it.
            _ if site == Some("same-origin") => Ok(()),
            Some(origin) if is_listed(origin) => Ok(()),
            Some(origin) => Err(format!("pages of {:?} may not call this server; {advice}", shorten(origin))),
            // The user has typed the address.
            None if site == Some("none") => Ok(()),
            None if site.is_some() => Err(format!("a page may call this server only with CORS; {advice}")),
            None if request.uri().path() == FLUSH_CACHE && is_browser(headers) => {
                Err(format!("a browser must send {FLUSH_CACHE} as a POST from an allowed page; {advice}"))
            }
            None => Ok(()),
        }
    }
}

/// The values of a header. One that is not text becomes `?`, which no rule allows.
fn values(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers.get_all(name).into_iter().map(|value| value.to_str().unwrap_or("?"))
}

/// Recognizes a browser by two headers that a page cannot remove from a cross-origin request. Over plain HTTP to
/// another machine, a browser does not say which page a GET is from.
fn is_browser(headers: &HeaderMap) -> bool {
    values(headers, header::USER_AGENT).any(|agent| agent.starts_with("Mozilla/"))
        && headers.contains_key(header::ACCEPT_LANGUAGE)
}

pub(crate) async fn guard(State(guard): State<Arc<OriginGuard>>, request: Request, next: Next) -> Response {
    if let Err(why) = guard.check_host(request.headers()).and_then(|()| guard.check_page(&request)) {
        metrics::counter!("baton_http_forbidden_total").increment(1);
        body::discard(request.into_body().into_data_stream());
        return ApiError::new(StatusCode::FORBIDDEN, why).into_response();
    }
    let Some(origin) = request.headers().get(header::ORIGIN).cloned() else { return next.run(request).await };
    let is_preflight =
        request.method() == Method::OPTIONS && request.headers().contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    let mut response = if is_preflight { preflight(request.headers()) } else { next.run(request).await };
    response.headers_mut().extend([
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
        (header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("x-request-id, request-id, retry-after")),
        (header::VARY, HeaderValue::from_static("origin")),
    ]);
    response
}

/// A preflight carries no key, so it is answered before any is asked for.
fn preflight(asked: &HeaderMap) -> Response {
    let terms = [
        ("access-control-allow-methods", "GET, POST, PUT, DELETE"),
        ("access-control-allow-private-network", "true"),
        ("access-control-max-age", "600"),
    ];
    let headers = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    (StatusCode::NO_CONTENT, terms, headers.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]), ())
        .into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_other_machines_reach_answers_to_any_name_until_some_are_listed() {
        let admits = |hosts: &[&str], host: &'static str| {
            let origins = Origins { hosts: hosts.iter().map(|it| it.parse().unwrap()).collect(), ..Origins::default() };
            let headers = HeaderMap::from_iter([(header::HOST, HeaderValue::from_static(host))]);
            OriginGuard { origins, is_local: false }.check_host(&headers).is_ok()
        };
        assert!(admits(&[], "baton-router.default.svc:30000"));
        assert!(!admits(&["llm.test"], "baton-router.default.svc:30000"));
        // A kubelet's probe.
        assert!(admits(&["llm.test"], "192.0.2.7:30000"));
    }
}
