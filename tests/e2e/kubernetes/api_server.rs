//! Serves objects by their paths, as far as the daemon asks for them.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use serde_json::{Value, json};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Health {
    #[default]
    Up,
    Down,
    Throttling,
}

#[derive(Default)]
pub struct Store {
    pub health: Health,
    pub objects: BTreeMap<String, Value>,
    pub events: Vec<Value>,
    /// The field selector of each list or watch of pods across namespaces.
    pub selectors: Vec<String>,
    /// A resource version is an index into this.
    changes: Vec<(&'static str, Value)>,
    oldest_version: usize,
}

impl Store {
    pub fn put(&mut self, path: &str, mut object: Value) {
        object["metadata"]["resourceVersion"] = (self.changes.len() + 1).to_string().into();
        let before = self.objects.insert(path.to_owned(), object.clone());
        self.changes.push((if before.is_some() { "MODIFIED" } else { "ADDED" }, object));
    }

    pub fn delete(&mut self, path: &str) {
        self.changes.push(("DELETED", self.objects.remove(path).unwrap()));
    }

    /// What many can read: the Events, and the pods with their conditions.
    pub fn public_text(&self) -> String {
        let pods: Vec<_> = self.objects.values().filter(|object| object["kind"] == "Pod").collect();
        json!([self.events, pods]).to_string()
    }

    /// Forgets the changes so far, so that a watch that has not sent them all expires.
    pub fn compact(&mut self) {
        self.oldest_version = self.changes.len();
    }

    fn answer(&mut self, method: &str, path: &str, query: &Query, body: Value) -> (u16, Value) {
        match method {
            _ if self.health == Health::Throttling => refusal(429, "TooManyRequests"),
            "POST" if path.ends_with("/stallreports") => {
                self.put(&format!("{path}/{}", body["metadata"]["name"].as_str().unwrap()), body.clone());
                (201, body)
            }
            "POST" => {
                self.events.push(body.clone());
                (201, body)
            }
            "PATCH" if let Some(path) = path.strip_suffix("/status") => self.patch_status(path, &body),
            "PATCH" | "DELETE" if !self.objects.contains_key(path) => refusal(404, "NotFound"),
            "PATCH" => {
                let object = self.objects.get_mut(path).unwrap();
                object.as_object_mut().unwrap().extend(body.as_object().unwrap().clone());
                (200, object.clone())
            }
            "DELETE" => (200, self.objects.remove(path).unwrap()),
            _ if ["/pods", "/jobs", "/stallreports"].iter().any(|kind| path.ends_with(kind)) => {
                (200, self.list(path, query))
            }
            _ => self.objects.get(path).map_or(refusal(404, "NotFound"), |object| (200, object.clone())),
        }
    }

    fn patch_status(&mut self, path: &str, patch: &Value) -> (u16, Value) {
        let Some(mut pod) = self.objects.get(path).cloned() else { return refusal(404, "NotFound") };
        if pod["metadata"]["uid"] != patch["metadata"]["uid"] {
            return refusal(409, "Conflict");
        }
        pod["status"]["conditions"] = patch["status"]["conditions"].clone();
        self.put(path, pod.clone());
        (200, pod)
    }

    fn list(&self, path: &str, query: &Query) -> Value {
        let kind = path.rsplit('/').next().unwrap();
        let is_in_list =
            |at: &str| at.rsplit('/').nth(1) == Some(kind) && (at.starts_with(path) || !path.contains("/namespaces/"));
        let found = self.objects.iter().filter(|(at, it)| is_in_list(at) && selects(query, it));
        let number = |key: &str| query.get(key).and_then(|it| it.parse::<usize>().ok());
        let (start, limit) = (number("continue").unwrap_or(0), number("limit").unwrap_or(10_000));
        let items: Vec<_> = found.skip(start).take(limit).map(|(_, object)| object).collect();
        let next = (items.len() == limit).then(|| (start + limit).to_string());
        json!({"metadata": {"resourceVersion": self.changes.len().to_string(), "continue": next}, "items": items})
    }
}

type Query = BTreeMap<String, String>;

fn selects(query: &Query, object: &Value) -> bool {
    let terms = |key: &str| query.get(key).into_iter().flat_map(|it| it.split(',')).filter_map(|it| it.split_once('='));
    let field = |path: &str| path.split('.').fold(object, |object, name| &object[name]);
    terms("fieldSelector").all(|(path, value)| (field(path.trim_end_matches('!')) == value) != path.ends_with('!'))
        && terms("labelSelector").all(|(key, value)| object["metadata"]["labels"][key] == value)
}

fn refusal(code: u16, reason: &str) -> (u16, Value) {
    (code, json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason}))
}

pub struct ApiServer {
    store: Arc<Mutex<Store>>,
    port: u16,
}

impl ApiServer {
    pub fn start() -> Self {
        let (listener, store) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Store>>::default());
        let server = Self { store: store.clone(), port: listener.local_addr().unwrap().port() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let store = store.clone();
                std::thread::spawn(move || serve(&stream, &store));
            }
        });
        server
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap()
    }

    pub fn kubeconfig(&self) -> String {
        let cluster = json!({"name": "mock", "cluster": {"server": format!("http://127.0.0.1:{}", self.port)}});
        let context = json!({"name": "mock", "context": {"cluster": "mock"}});
        json!({"clusters": [cluster], "contexts": [context], "current-context": "mock"}).to_string()
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        // This ends the watches' threads.
        self.store.lock().into_iter().for_each(|mut store| store.health = Health::Down);
    }
}

fn serve(mut stream: &TcpStream, store: &Mutex<Store>) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, target, _] = head.first().map_or("", String::as_str).split(' ').collect::<Vec<_>>()[..] else {
        return Ok(());
    };
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let query: Query = form_urlencoded::parse(query.as_bytes()).into_owned().collect();

    let mut locked = store.lock().unwrap();
    if path == "/api/v1/pods" {
        locked.selectors.push(query.get("fieldSelector").cloned().unwrap_or_default());
    }
    let start = |code| format!("HTTP/1.1 {code} \r\ncontent-type: application/json\r\nconnection: close\r\n\r\n");
    match locked.health {
        Health::Down => Ok(()),
        Health::Up if query.contains_key("watch") => {
            drop(locked);
            stream.write_all(start(200).as_bytes())?;
            watch(stream, store, &query)
        }
        _ => {
            let (code, answer) = locked.answer(method, path, &query, body);
            stream.write_all(format!("{}{answer}", start(code)).as_bytes())
        }
    }
}

fn watch(mut stream: &TcpStream, store: &Mutex<Store>, query: &Query) -> io::Result<()> {
    let mut version: usize = query["resourceVersion"].parse().unwrap();
    loop {
        std::thread::sleep(Duration::from_millis(50));
        let store = store.lock().unwrap();
        if store.health == Health::Down {
            return Ok(());
        }
        if version < store.oldest_version {
            return writeln!(stream, "{}", json!({"type": "ERROR", "object": refusal(410, "Expired").1}));
        }
        for (kind, object) in store.changes[version..].iter().filter(|(_, object)| selects(query, object)) {
            stream.write_all(format!("{}\n", json!({"type": kind, "object": object})).as_bytes())?;
        }
        version = store.changes.len();
    }
}
