//! What the server answers.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use http::request::Parts;
use http::uri::Authority;
use http::{HeaderValue, Method, StatusCode, header};
use profcol_model::Profiles;
use profcol_pipeline::{async_trait, lock};
use profcol_transport::grpc::Status;
use profcol_transport::server::{HttpHandler, HttpRequest, Response, respond, text};
use tokio::sync::Semaphore;

use crate::past::Past;
use crate::question::Question;
use crate::window::SharedWindow;
use crate::{notice, page, report, wall_time};

const HTML: &str = "text/html; charset=utf-8";

/// The text of source files, by the paths that profiles have for them.
pub type Sources = foldhash::HashMap<String, Arc<[u8]>>;

type Route = fn(&str, &[Profiles], &Question) -> Response;

pub struct Routes {
    window: Arc<SharedWindow>,
    past: Option<Arc<Mutex<Past>>>,
    is_local: bool,
    /// A live window has none.
    title: Option<Arc<str>>,
    sources: Sources,
    /// One question at a time, which bounds the CPU and memory that readers can take.
    turn: Arc<Semaphore>,
}

fn is_loopback(host_and_port: &str) -> bool {
    host_and_port.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']).to_lowercase();
        host == "localhost"
            || host.ends_with(".localhost")
            || host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback())
    })
}

fn download(content_type: &'static str, disposition: &'static str, body: Vec<u8>) -> Response {
    let mut response = respond(StatusCode::OK, content_type, body);
    response.headers_mut().insert(header::CONTENT_DISPOSITION, HeaderValue::from_static(disposition));
    response
}

fn pprof(batches: &[Profiles], question @ Question { subject, base, .. }: &Question) -> Response {
    let selected = match base {
        None => subject.export(batches),
        Some(base) => {
            let amounts = [subject, base].map(|it| it.amount(batches));
            let Some(scale) = question.scale(batches, amounts) else {
                return text(
                    StatusCode::BAD_REQUEST,
                    notice::about([batches; 2], question, amounts).unwrap_or_default(),
                );
            };
            subject.export_against(base, scale, batches)
        }
    };
    download(
        "application/octet-stream",
        "attachment; filename=profile.pb.gz",
        profcol_proto::pprof::encode(&selected),
    )
}

impl Routes {
    pub fn new(
        window: Arc<SharedWindow>,
        past: Option<Past>,
        endpoint: &str,
        title: Option<&str>,
        sources: Sources,
    ) -> Self {
        Self {
            window,
            past: past.map(|past| Arc::new(past.into())),
            is_local: is_loopback(endpoint),
            title: title.map(Arc::from),
            sources,
            turn: Arc::new(Semaphore::new(1)),
        }
    }

    async fn route(&self, path: &str, query: String) -> Response {
        let title = self.title.clone().unwrap_or_default();
        let route: Route = match path {
            "/" => return respond(StatusCode::OK, HTML, page::render(&title, self.title.is_none(), "null")),
            "/api/report" => |_, batches, question| {
                respond(StatusCode::OK, "application/json", report::to_json([batches; 2], question, false).0)
            },
            "/api/source" => {
                let path = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "file");
                return match path.and_then(|(_, path)| self.sources.get(&*path)) {
                    Some(source) => respond(StatusCode::OK, "text/plain; charset=utf-8", source.to_vec()),
                    None => text(StatusCode::NO_CONTENT, ""),
                };
            }
            "/wall-time.json" => |_, batches, question| match wall_time::rows(batches, question) {
                Ok(rows) => {
                    let json = serde_json::to_vec(&rows).expect("a row has only text and numbers");
                    respond(StatusCode::OK, "application/json", json)
                }
                Err(message) => text(StatusCode::BAD_REQUEST, message),
            },
            "/profile.html" => |title, batches, question| {
                download(
                    HTML,
                    "attachment; filename=profile.html",
                    page::of_selection(title, batches, question).into(),
                )
            },
            "/debug/pprof/profile" => |_, batches, question| pprof(batches, question),
            _ => return text(StatusCode::NOT_FOUND, "the page is at /, and pprof at /debug/pprof/profile"),
        };
        let turn = self.turn.clone().acquire_owned().await;
        let past = self.past.clone();
        let (mut batches, spans) = {
            let mut window = lock(&self.window);
            (window.batches(Instant::now()), window.spans())
        };
        let answer = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let mut past = past.as_deref().map(lock);
            let known: Vec<_> =
                batches.iter().cloned().chain(past.as_mut().map(|past| past.overview())).collect();
            let mut question = Question::parse(&query, &known, spans)?;
            past.iter_mut().try_for_each(|past| past.extend(&mut batches, &mut question))?;
            Ok::<_, String>(route(&title, &batches, &question))
        });
        match answer.await {
            Ok(answer) => answer.unwrap_or_else(|message| text(StatusCode::BAD_REQUEST, message)),
            Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        }
    }
}

#[async_trait]
impl HttpHandler for Routes {
    /// The header makes a browser ask for a password.
    fn unauthorized(&self, _: &Parts, status: Status) -> Response {
        let mut response = text(StatusCode::UNAUTHORIZED, status.message);
        response
            .headers_mut()
            .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"profcol\""));
        response
    }

    async fn handle(&self, request: &mut HttpRequest) -> Response {
        let (uri, headers) = (&request.head.uri, &request.head.headers);
        let host =
            uri.authority().map(Authority::as_str).or_else(|| headers.get(header::HOST)?.to_str().ok());
        // Any site can point its own name at 127.0.0.1, and a browser would then let it read the answers.
        if self.is_local && !host.is_some_and(is_loopback) {
            return text(
                StatusCode::FORBIDDEN,
                "this viewer listens on localhost, and answers only to that name",
            );
        }
        if ![Method::GET, Method::HEAD].contains(&request.head.method) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "use GET");
        }
        let mut response = self.route(uri.path(), uri.query().unwrap_or_default().to_owned()).await;
        // `go tool pprof` shows an error's text only with this header.
        response.headers_mut().insert("x-go-pprof", HeaderValue::from_static("1"));
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    }
}
