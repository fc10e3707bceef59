//! Asks 1,000 simulated nodes, which one listener on loopback plays.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use iostall::bench::{Answer, Cluster, ClusterConfig, ClusterKey, NodeAnswer, Peer, SIGNATURE_HEADER, Vote};
use iostall_tests::Scratch;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

/// The time that a node takes to look at its processes.
const DELAY: Duration = Duration::from_millis(50);

/// Returns the answer of the node with this name to this question.
type Respond = fn(String, &serde_json::Value) -> serde_json::Value;

async fn answer(mut stream: TcpStream, key: ClusterKey, open: Arc<[AtomicUsize; 2]>, respond: Respond) {
    open[1].fetch_max(open[0].fetch_add(1, Ordering::Relaxed) + 1, Ordering::Relaxed);
    let mut request = Vec::new();
    let (question, fields): (&[u8], serde_json::Value) = loop {
        assert_ne!(stream.read_buf(&mut request).await.unwrap(), 0);
        let body = &request[request.iter().position(|&byte| byte == b'{').unwrap_or(request.len())..];
        if let Ok(fields) = serde_json::from_slice(body) {
            break (body, fields);
        }
    };
    let (body, signature) = key.seal_answer(question, &respond(fields["node"].as_str().unwrap().to_owned(), &fields));
    let head = format!(
        "HTTP/1.1 200 OK\r\n{SIGNATURE_HEADER}: {}\r\ncontent-length: {}\r\n\r\n",
        signature.to_str().unwrap(),
        body.len()
    );
    tokio::time::sleep(DELAY).await;
    open[0].fetch_sub(1, Ordering::Relaxed);
    stream.write_all(&[head.as_bytes(), &body].concat()).await.unwrap();
}

/// Runs `measure` with a cluster of such nodes and their names. Returns the most connections that were open.
pub fn with_a_thousand(respond: Respond, measure: impl AsyncFnOnce(Cluster, Vec<String>)) -> usize {
    let dir = Scratch::default();
    iostall::bench::allow_all_files();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(1024).unwrap();
        let (key_file, listen, host) =
            (dir.cluster_key().into(), listener.local_addr().unwrap(), Some("127.0.0.1".into()));
        let cluster = Cluster::load(ClusterConfig {
            key_file,
            listen,
            node: None,
            host,
            addresses: Default::default(),
            nodes: None,
        })
        .unwrap();
        // How many are open, and the most that were.
        let open = Arc::new([0, 0].map(AtomicUsize::new));
        let (key, counted) = (cluster.key.clone(), open.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer(stream, key.clone(), counted.clone(), respond));
            }
        });
        measure(cluster, (0..1000).map(|index| format!("n{index}")).collect()).await;
        open[1].load(Ordering::Relaxed)
    })
}

pub fn ask_a_thousand() {
    let abstain =
        |node, _: &_| serde_json::json!(NodeAnswer { node, answer: Answer::Vote(Box::new(Vote::abstention())) });
    let most = with_a_thousand(abstain, async |cluster, nodes| {
        let start = Instant::now();
        let answers = cluster.ask(Peer::all(&Default::default(), nodes)).await;
        let answered = answers.iter().filter(|(_, answer)| answer.known().is_some()).count();
        println!("{answered} of 1000 nodes, each taking {DELAY:?}, answered in {:.2?} (target 5 s)", start.elapsed());
    });
    println!("over at most {most} connections");
}
