//! Lets web pages from the origins that the operator names call the server.

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use eitri_api::{ApiError, ErrorKind};

const ANY: &str = "*";

#[derive(Clone)]
pub struct Origin(String);

impl std::str::FromStr for Origin {
    type Err = &'static str;

    /// A browser sends its origin in lower case, with no path and no default port.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let origin = text.trim_end_matches('/').to_ascii_lowercase();
        let is_host = |host: &str| !host.is_empty() && !host.contains(['/', '*', ',', ' ']);
        let default_port = match origin.split_once("://") {
            _ if origin == ANY => "",
            Some(("http", host)) if is_host(host) => ":80",
            Some(("https", host)) if is_host(host) => ":443",
            Some((_, host)) if is_host(host) => "",
            _ => return Err("expected one origin such as http://localhost:5173, or * for any"),
        };
        Ok(Self(origin.strip_suffix(default_port).unwrap_or(&origin).into()))
    }
}

/// The headers that let the calling page read the response. There are none unless its origin is allowed.
pub fn permission(request: &Parts, allowed: &[Origin]) -> HeaderMap {
    let is_allowed = |origin: &&HeaderValue| allowed.iter().any(|Origin(own)| own == ANY || own == *origin);
    let Some(origin) = request.headers.get(header::ORIGIN).filter(is_allowed) else {
        return HeaderMap::new();
    };
    HeaderMap::from_iter([
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone()),
        (header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after")),
        (header::VARY, HeaderValue::from_static("origin")),
    ])
}

/// A browser asks so before a page's request, and sends no key with it.
pub fn is_preflight(request: &Parts) -> bool {
    request.method == Method::OPTIONS && request.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
}

pub fn answer_preflight(request: &Parts, is_permitted: bool) -> Result<Response, ApiError> {
    if !is_permitted {
        let origin =
            request.headers.get(header::ORIGIN).and_then(|origin| origin.to_str().ok()).unwrap_or("nowhere");
        let message =
            format!("pages from {origin:.200} may not call this server; allow them with --cors-origin");
        return Err(ApiError::new(ErrorKind::Forbidden, message));
    }
    let mut headers = HeaderMap::from_iter([
        (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST")),
        (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600")),
    ]);
    // The SDKs send many headers of their own.
    let wanted = request.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    headers.extend(wanted.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())));
    Ok((StatusCode::NO_CONTENT, headers).into_response())
}
