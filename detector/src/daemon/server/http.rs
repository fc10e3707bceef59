//! The HTTP listeners: for `/metrics`, for `/healthz`, and the one at which other nodes ask about a job.

use std::convert::Infallible;
use std::future::Future;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::connections::{Connections, Trust};
use super::rate_limit::RateLimit;
use crate::cluster::{
    Answer, ClusterKey, MAX_MESSAGE_BYTES, NodeAnswer, Order, QUESTION_PATH, Question, SIGNATURE_HEADER, Tickets,
};
use crate::daemon::message::{Mailbox, Message};
use crate::daemon::metrics::ErrorKind;
use crate::os;

/// A connection carries one request, and lasts at most this long.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
/// One with a fresh order lasts for longer than any `stack-timeout`.
const ORDER_LIFETIME: Duration = Duration::from_mins(6);
const MAX_HEAD_BYTES: usize = 8192;

type Response = hyper::Response<Full<Bytes>>;

pub fn bind_http(address: SocketAddr) -> Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn refuse(status: StatusCode, why: &'static str) -> Response {
    respond(status, "text/plain", why)
}

pub async fn serve_metrics(listener: TcpListener, engine: Mailbox) {
    // Anyone who can connect may ask, so all of them together get one user's rate limit.
    let rate_limit = RateLimit::new(0);
    serve(listener, move |request| {
        let (engine, rate_limit) = (engine.clone(), rate_limit.clone());
        async move {
            match ([Method::GET, Method::HEAD].contains(request.method()), request.uri().path()) {
                (true, "/metrics") => {
                    let render = async {
                        let (snapshot, reader) = engine.ask(Message::Metrics).await;
                        snapshot.render(reader)
                    };
                    let text = rate_limit.spend(render).await;
                    respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text)
                }
                // Outside the rate limit, or a flood of other requests would get the daemon restarted.
                (true, "/healthz") => health(&engine).await,
                _ => refuse(StatusCode::NOT_FOUND, "the metrics are at GET /metrics\n"),
            }
        }
    })
    .await;
}

pub async fn serve_health(listener: TcpListener, engine: Mailbox) {
    serve(listener, move |request| {
        let engine = engine.clone();
        async move {
            match request.uri().path() {
                "/healthz" => health(&engine).await,
                _ => refuse(StatusCode::NOT_FOUND, "this listener has only /healthz\n"),
            }
        }
    })
    .await;
}

async fn health(engine: &Mailbox) -> Response {
    engine.ask(Message::Heartbeat).await;
    respond(StatusCode::OK, "text/plain", "ok\n")
}

pub async fn serve_peers(listener: TcpListener, engine: Mailbox, key: ClusterKey) {
    let peers = Arc::new(Peers { engine, key, rate_limit: RateLimit::new(0), tickets: Mutex::default() });
    serve(listener, move |request| {
        let peers = peers.clone();
        async move { peers.respond(request).await }
    })
    .await;
}

struct Peers {
    engine: Mailbox,
    key: ClusterKey,
    rate_limit: Arc<RateLimit>,
    tickets: Mutex<Tickets>,
}

impl Peers {
    async fn respond(&self, request: Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        if head.uri.path() != QUESTION_PATH || head.method != Method::POST {
            return refuse(StatusCode::NOT_FOUND, "this listener is for other iostall daemons of its version\n");
        }
        let Ok(body) = Limited::new(body, MAX_MESSAGE_BYTES).collect().await.map(|body| body.to_bytes()) else {
            return refuse(StatusCode::PAYLOAD_TOO_LARGE, "the question is too long\n");
        };
        let opened = self.key.open_question(&body, head.headers.get(SIGNATURE_HEADER));
        let Some(Ok(mut question)) = opened else {
            self.engine.count_error(ErrorKind::Peer);
            return match opened {
                Some(_) => refuse(StatusCode::BAD_REQUEST, "the question is malformed\n"),
                None => refuse(StatusCode::FORBIDDEN, "the question is not signed with this cluster's key\n"),
            };
        };
        let trust = head.extensions.get::<Arc<Trust>>().expect("`serve` adds it");
        trust.is_signed.store(true, Ordering::Relaxed);
        let answer = match question.order.take() {
            Some(order) => self.obey(question, order, trust).await,
            None => self.rate_limit.spend(self.engine.ask(|reply| Message::Question { question, reply })).await.await,
        };
        let (answer, signature) = self.key.seal_answer(&body, &answer);
        let mut response = respond(StatusCode::OK, "application/json", answer);
        response.headers_mut().insert(SIGNATURE_HEADER, signature);
        response
    }

    async fn obey(&self, question: Question, order: Order, trust: &Trust) -> NodeAnswer {
        let Some(ticket) = &question.ticket else {
            let ticket = self.tickets.lock().await.issue(os::now());
            return NodeAnswer { node: question.node, answer: Answer::Ticket(ticket) };
        };
        let Some(issued) = self.tickets.lock().await.redeem(ticket, os::now()) else {
            self.engine.count_error(ErrorKind::Peer);
            let answer = Answer::Refusal("the order came late, or for a second time".into());
            return NodeAnswer { node: question.node, answer };
        };
        trust.is_fresh_order.store(true, Ordering::Relaxed);
        self.rate_limit.spend(self.engine.ask(|reply| Message::Order { question, order, issued, reply })).await.await
    }
}

async fn serve<F>(listener: TcpListener, handle: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static)
where
    F: Future<Output = Response> + Send + 'static,
{
    let mut connections = Connections::default();
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        if !connections.make_room_for(client.ip()) {
            continue;
        }
        let (handle, trust) = (handle.clone(), Arc::<Trust>::default());
        let (for_request, for_lifetime) = (trust.clone(), trust.clone());
        let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(for_request.clone());
            let response = handle(request);
            async move { Ok::<_, Infallible>(response.await) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        let task = tokio::spawn(async move {
            // hyper has told a client that sent garbage what it can.
            let mut connection = std::pin::pin!(connection);
            if timeout(CONNECTION_LIFETIME, &mut connection).await.is_err()
                && for_lifetime.is_fresh_order.load(Ordering::Relaxed)
            {
                let _ = timeout(ORDER_LIFETIME, connection).await;
            }
        });
        connections.add(client.ip(), trust, task.abort_handle());
        // Its request must be read before a flood of later connections pushes it out.
        tokio::task::yield_now().await;
    }
}
