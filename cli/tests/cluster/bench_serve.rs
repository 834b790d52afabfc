//! `baton bench serve`, on mock servers and the tiny model.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Output;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};

use serde_json::{Value, json};

use crate::harness::{Process, baton};

const TOKEN: &str = "data: {\"choices\": [{\"text\": \"a\"}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";

/// A server of completions, which keeps the bodies that it was sent.
struct Mock {
    url: String,
    bodies: Arc<Mutex<Vec<Value>>>,
}

impl Mock {
    /// `answer` is given the request's number, and gives a status and a body.
    fn new(answer: impl Fn(usize) -> (u16, String) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), bodies: Arc::default() };
        let (bodies, answer) = (Arc::clone(&mock.bodies), Arc::new(answer));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let (bodies, answer) = (Arc::clone(&bodies), Arc::clone(&answer));
                std::thread::spawn(move || {
                    let keep = |body| {
                        let mut bodies = bodies.lock().unwrap();
                        bodies.push(body);
                        bodies.len() - 1
                    };
                    let models = || (200, json!({"data": [{"id": "mock"}]}).to_string());
                    let (status, body) = read_body(&stream).map(keep).map_or_else(models, &*answer);
                    let _ = write!(stream, "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                });
            }
        });
        mock
    }

    fn healthy() -> Self {
        Self::new(|_| whole())
    }

    /// The prompts that `flags` make, in the order of arrival.
    fn prompts(flags: &str) -> Vec<Vec<u32>> {
        let mock = Self::healthy();
        report(&mock.url, flags);
        mock.bodies.lock().unwrap().iter().map(|body| serde_json::from_value(body["prompt"].clone()).unwrap()).collect()
    }
}

fn read_body(stream: &TcpStream) -> Option<Value> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let mut body = vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: "))?.parse().unwrap()];
    reader.read_exact(&mut body).unwrap();
    serde_json::from_slice(&body).ok()
}

fn whole() -> (u16, String) {
    (200, [TOKEN, TOKEN, DONE].concat())
}

fn bench(url: &str, flags: &str) -> Output {
    baton(&format!("bench serve --url {url} {flags}")).output().unwrap()
}

fn report(url: &str, flags: &str) -> Value {
    let output = bench(url, &format!("--json {flags}"));
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn the_seed_decides_the_prompts() {
    let [first, again, other] =
        [1, 1, 2].map(|seed| Mock::prompts(&format!("--requests 4 --token-ids 5-9 --seed {seed}")));
    assert!(first == again && first != other && first[0] != first[1]);
    assert!(first.iter().all(|prompt| prompt.len() == 128 && prompt.iter().all(|id| (5..=9).contains(id))));
}

#[test]
fn each_turn_extends_the_one_before_and_waits_for_it() {
    let flags = "--load multi-turn --groups 2 --turns 3 --requests 40 --seed 1 --prefix-tokens 20 --input-tokens 4 --output-tokens 2";
    let prompts = Mock::prompts(&format!("{flags} --concurrency 6 --warm-up"));
    for opening in &prompts[..2] {
        let turns: Vec<_> = prompts.iter().filter(|prompt| prompt.starts_with(&opening[..20])).collect();
        assert_eq!(turns[..5].iter().map(|turn| turn.len()).collect::<Vec<_>>(), [21, 24, 30, 36, 24]);
        assert!(turns[1..4].windows(2).all(|pair| pair[1].starts_with(pair[0])));
    }
    let report = report(&Mock::healthy().url, "--load multi-turn --groups 1 --requests 5 --concurrency 5 --timelines");
    let turns = report["runs"][0]["timelines"].as_array().unwrap();
    assert!(turns.len() == 5 && turns.windows(2).all(|pair| pair[0]["ended"].as_f64() <= pair[1]["sent"].as_f64()));
}

#[test]
fn a_concurrency_is_reached_and_not_exceeded_and_a_rate_waits_for_no_answer() {
    for (pace, together) in [("--concurrency 3", 3), ("--rate 1000", 12)] {
        let (barrier, open) = (Barrier::new(together), AtomicUsize::new(0));
        let mock = Mock::new(move |_| {
            assert!(open.fetch_add(1, SeqCst) < together);
            barrier.wait();
            open.fetch_sub(1, SeqCst);
            whole()
        });
        assert_eq!(report(&mock.url, &format!("--requests 12 --timeout 120 {pace}"))["runs"][0]["completed"], 12);
    }
}

#[test]
fn a_trace_keeps_its_sharing_its_lengths_and_its_times() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let line =
        |at, tokens, ids| json!({"timestamp": at, "input_length": tokens, "output_length": 100, "hash_ids": ids});
    write!(file, "\u{feff}{}\r\n\r\n{}\r\n", line(0, 1024, [7, 8]), line(200, 768, [7, 9])).unwrap();
    let flags = format!("--trace {} --block-tokens 16", file.path().display());
    let prompts = Mock::prompts(&format!("{flags} --concurrency 1"));
    assert_eq!((prompts[0].len(), prompts[1].len()), (32, 24));
    assert!(prompts[0][..16] == prompts[1][..16] && prompts[0][16..24] != prompts[1][16..]);
    let report = report(&Mock::healthy().url, &format!("{flags} --speedup 2 --timelines"));
    let second = &report["runs"][0]["timelines"][1];
    assert!(second["sent"].as_f64().unwrap() >= 0.1 && second["wanted_tokens"] == 4, "{second}");
}

#[test]
fn every_kind_of_failure_is_counted_shown_harmlessly_and_fails_the_command() {
    let mock = Mock::new(|at| match at {
        0 | 1 => (429, json!({"error": {"message": "full\x1b[2J"}}).to_string()),
        2 => (200, TOKEN.to_owned()),
        3 => (200, format!("{TOKEN}data: {}\n\n{DONE}", json!({"error": {"message": "lost"}}))),
        4 => (200, DONE.to_owned()),
        _ => whole(),
    });
    let output = bench(&mock.url, "--requests 7");
    let table = String::from_utf8(output.stdout).unwrap();
    for expected in [
        "2 completed and 5 failed",
        "Cache hits: not reported",
        "2 failed: http://127.0.0.1",
        "429 Too Many Requests: full\\u001b[2J",
        "1 failed: the answer was cut off",
        "1 failed: the stream failed: lost",
        "1 failed: the stream had no output",
        "2 answers were shorter",
    ] {
        assert!(table.contains(expected), "no {expected:?} in:\n{table}");
    }
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(1), &b"error: 5 of 7 requests failed\n"[..]));
}

#[test]
fn ids_past_the_vocabulary_are_answered_with_the_flag_that_chooses_them() {
    let mock = Mock::new(|_| (400, json!({"error": {"message": "the vocabulary has 320 tokens"}}).to_string()));
    let table = String::from_utf8(bench(&mock.url, "--requests 1").stdout).unwrap();
    assert!(table.contains("--token-ids") && table.contains("(1 at a time)"), "{table}");
    for flags in ["--warm-up", "--goodput --max-ttft 1 --max-tpot 1"] {
        let error = String::from_utf8(bench(&mock.url, &format!("--requests 1 {flags}")).stderr).unwrap();
        assert!(error.contains("--token-ids"), "{error}");
    }
}

#[test]
fn an_older_plot_outlasts_a_run_that_fails_and_is_replaced_whole_by_one_that_ends() {
    let (plot, older) = (tempfile::NamedTempFile::new().unwrap(), "older\n".repeat(100_000));
    std::fs::write(plot.path(), &older).unwrap();
    let flags = format!("--requests 1 --warm-up --plot {}", plot.path().display());
    assert!(!bench(&Mock::new(|_| (500, String::new())).url, &flags).status.success());
    assert!(std::fs::read_to_string(plot.path()).unwrap() == older);
    report(&Mock::healthy().url, &flags);
    let newer = std::fs::read_to_string(plot.path()).unwrap();
    assert!(newer.contains("<svg") && !newer.contains("older"));
}

#[test]
fn a_server_that_never_answers_times_out() {
    let never = Barrier::new(2);
    let mock = Mock::new(move |_| (never.wait(), whole()).1);
    let output = bench(&mock.url, "--requests 1 --timeout 0.05");
    assert!(String::from_utf8(output.stdout).unwrap().contains("1 failed: it did not end within --timeout"));
}

#[test]
fn the_search_for_goodput_stops_below_the_rate_that_was_refused() {
    let mock = Mock::new(|at| if at < 20 { whole() } else { (429, String::new()) });
    let plot = tempfile::NamedTempFile::new().unwrap();
    let flags =
        "--goodput --max-ttft 600 --max-tpot 600 --requests 10 --rate 100 --refinements 1 --min-duration 0.05 --plot";
    let report = report(&mock.url, &format!("{flags} {}", plot.path().display()));
    let runs = report["runs"].as_array().unwrap();
    let rates: Vec<_> = runs.iter().map(|run| run["pace"]["rate"].as_f64().unwrap().round()).collect();
    assert_eq!(rates, [100.0, 200.0, 400.0, 283.0]);
    assert_eq!(runs.iter().map(|run| &run["planned"]).collect::<Vec<_>>(), [10, 10, 20, 14]);
    assert!(report["goodput"]["requests_per_second"].as_f64().unwrap() <= 200.0 && runs[2]["within_limits"] == 0);
    assert!(std::fs::read_to_string(plot.path()).unwrap().contains("Within both limits"));
    let bodies = mock.bodies.lock().unwrap();
    assert!(bodies[10..].iter().all(|body| body["prompt"] != bodies[0]["prompt"]), "a later run would hit the cache");
}

#[test]
fn bad_flags_are_refused_by_name_before_any_request() {
    let mock = Mock::healthy();
    for (flags, expected) in [
        ("--rate 0", "--rate"),
        ("--rate 1 --concurrency 2", "cannot be used with"),
        ("--requests 0", "--requests"),
        ("--goodput --max-ttft 1", "--max-tpot"),
        ("--speedup 2", "--trace"),
        ("--min-duration 1 --concurrency 2", "--goodput"),
        ("--refinements 1 --concurrency 2", "--goodput"),
        ("--groups 2", "--load shared-prefix"),
        ("--token-ids 9-3", "--token-ids"),
        ("--extra-body []", "JSON object"),
        (r#"--extra-body '{"stream":false}'"#, "`stream` must stay on"),
        ("--trace no/such.jsonl", "cannot use the trace no/such.jsonl"),
        ("--plot no/such.svg", "cannot write no/such.svg"),
    ] {
        let output = bench(&mock.url, flags);
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(expected), "{output:?}");
    }
    assert!(mock.bodies.lock().unwrap().is_empty());
}

#[test]
fn a_flag_that_does_nothing_is_named() {
    let mock = Mock::healthy();
    for (command, flag) in [
        ("bench serve --requests 1 --output-tokens 2", "--speedup"),
        ("bench serve --requests 1 --input-tokens 2", "--block-tokens"),
        ("probe --ids 7", "--system"),
    ] {
        let output = baton(&format!("{command} --url {} {flag} 2", mock.url)).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("{flag} does nothing")), "{output:?}");
    }
}

#[test]
fn a_flag_that_cannot_do_what_it_suggests_gets_a_warning() {
    let (mock, folder) = (Mock::healthy(), tempfile::tempdir().unwrap());
    let stderr = |groups: usize, extension: &str| {
        let plot = folder.path().join("plot").with_extension(extension);
        let flags =
            format!("--load multi-turn --requests 2 --concurrency 2 --groups {groups} --plot {}", plot.display());
        let output = bench(&mock.url, &flags);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(stderr(1, "svg").contains("--groups allows only 1 at a time"));
    assert!(stderr(2, "png").contains("--plot writes SVG"));
    assert_eq!(stderr(2, "SVG"), "");
}

#[tokio::test]
async fn a_cluster_serves_exactly_the_shared_prefixes_from_its_cache() {
    let cluster = Process::up("").await;
    let load = "--load shared-prefix --groups 2 --prefix-tokens 96 --input-tokens 32 --output-tokens 5 --requests 8";
    let report = report(cluster.url(), &format!("{load} --token-ids 3-319 --warm-up --concurrency 3 --timelines"));
    let run = &report["runs"][0];
    assert_eq!((&run["completed"], &run["short"], &run["hit_rate"]), (&json!(8), &json!(0), &json!(0.75)));
    assert!(run["timelines"].as_array().unwrap().iter().all(|timeline| timeline["output_tokens"] == 5));
    cluster.assert_clean().await;
}
