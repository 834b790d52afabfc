//! Mixed requests with their reference answers, and a view of a cluster's workers for tests that disturb them.

use std::io::Write;

use serde_json::{Value, json};

use crate::harness::{Api, Process, eventually, pid, prompt, with};

const ROUTE: &str = "/v1/completions";

/// One of many kinds of request, with up to `tokens` tokens in each answer. Every fourth prompt starts alike.
pub fn mixed(number: u32, tokens: u32) -> Value {
    let own = prompt(100 + number, 1 + (number as usize * 37) % 150);
    let prompt = [prompt(number % 4, (number as usize * 53) % 120), own].concat();
    let body = json!({"prompt": prompt, "seed": number, "max_tokens": 1 + (number * 131) % tokens, "logprobs": 1,
                      "ignore_eos": true, "stream": number.is_multiple_of(2), "cache_salt": "s".repeat(number as usize % 3)});
    let kinds = [
        json!({"temperature": 0}),
        json!({"top_k": 20, "top_p": 0.9, "min_p": 0.01}),
        json!({"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.2}),
        json!({"n": 3}),
        json!({"echo": true}),
        json!({"ignore_eos": false, "stop_token_ids": [7, 8], "min_tokens": 1, "logit_bias": {"7": 1, "40": 3}}),
        json!({"stop": ["ab", "the"]}),
    ];
    with(body, kinds[number as usize % kinds.len()].clone())
}

/// Four long streamed samples, with every option that makes sampling depend on the answer so far.
pub fn long() -> Value {
    json!({"prompt": prompt(1, 100), "n": 4, "seed": 5, "max_tokens": 900, "min_tokens": 900, "logprobs": 2, "echo": true,
           "stream": true, "frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.1})
}

/// For each choice: its text, tokens, logprobs, alternatives and finish reason. Or the error.
pub async fn read(response: reqwest::Response, body: &Value) -> Result<Value, String> {
    if response.status() != 200 {
        return Err(format!("{}: {}", response.status(), response.text().await.unwrap()));
    }
    let events =
        if body["stream"] == true { Api::events(response).await } else { vec![response.json().await.unwrap()] };
    let mut choices =
        vec![(String::new(), [(); 3].map(|()| Vec::new()), Value::Null); body["n"].as_u64().unwrap_or(1) as usize];
    for event in &events {
        for part in event["choices"].as_array().ok_or_else(|| event.to_string())? {
            let (text, lists, finish) = &mut choices[part["index"].as_u64().unwrap() as usize];
            *text += part["text"].as_str().unwrap();
            for (list, name) in lists.iter_mut().zip(["tokens", "token_logprobs", "top_logprobs"]) {
                list.extend(part["logprobs"][name].as_array().unwrap().iter().cloned());
            }
            finish.clone_from(&part["finish_reason"]);
        }
    }
    Ok(json!(choices))
}

pub async fn open(server: &Api, body: &Value) -> reqwest::Response {
    server.open(ROUTE, body).await
}

pub async fn answer(server: &Api, body: &Value) -> Result<Value, String> {
    read(open(server, body).await, body).await
}

/// What a unified server, with no cache to speak of, answers to each alone.
pub async fn references(bodies: &[Value]) -> Vec<Value> {
    let (unified, mut answers) = (Process::worker("decode", "").await, Vec::new());
    for (number, body) in bodies.iter().enumerate() {
        answers.push(answer(&unified, &with(body.clone(), json!({"cache_salt": number.to_string()}))).await.unwrap());
    }
    answers
}

/// The decode worker with the most requests, which must have some.
pub async fn busy_decoder(cluster: &Api) -> Value {
    let decoders = cluster.workers().await.into_iter().filter(|worker| worker["role"] == "decode");
    let busiest = decoders.max_by_key(|worker| worker["requests"].as_u64()).unwrap();
    assert_ne!(busiest["requests"], 0, "the answer ended before it could be disturbed");
    busiest
}

/// Signals a worker of `baton up`, and waits until another has taken its place.
pub async fn restart(cluster: &Api, worker: &Value, signal: libc::c_int) {
    Process::signal(pid(worker), signal);
    let is_back = |now: &Value| now["url"] == worker["url"] && now["pid"] != worker["pid"] && now["healthy"] == true;
    eventually("it is back", async || cluster.workers().await.iter().any(is_back)).await;
}

/// The sum of the router's own metrics whose name and labels start with `start`.
pub async fn counted(router: &Api, start: &str) -> u64 {
    let text = router.get("/metrics").await.1;
    text.lines()
        .filter(|line| line.starts_with(start))
        .map(|it| it.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

pub async fn moves(router: &Api, cause: &str) -> u64 {
    counted(router, &format!("baton_router_moves_total{{cause=\"{cause}\"")).await
}

/// A count from the environment, for a longer run by hand.
pub fn scale(variable: &str, default: u32) -> u32 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

/// Stops one thread of a child of this test, until it is dropped. The rest of the process goes on.
pub struct StuckThread(libc::pid_t);

impl StuckThread {
    /// Stops the thread `name`. Where the system forbids that, it says why and returns `None`.
    pub fn new(process: &Process, name: &str) -> Option<Self> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().map(Result::unwrap);
        let is_named = |thread: &std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
        };
        let id: libc::pid_t =
            threads.filter(is_named).map(|it| it.file_name().to_str().unwrap().parse().unwrap()).min().unwrap();
        // SAFETY: no call is given a pointer that it reads or writes.
        unsafe {
            if libc::ptrace(libc::PTRACE_SEIZE, id, 0usize, 0usize) != 0 {
                let why = std::io::Error::last_os_error();
                // Unlike `eprintln!`, this is not captured.
                let _ = writeln!(std::io::stderr(), "SKIPPED: a test that stops a thread; ptrace is refused: {why}");
                return None;
            }
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, id, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(id, std::ptr::null_mut(), libc::__WALL), id);
        }
        Some(Self(id))
    }
}

impl Drop for StuckThread {
    fn drop(&mut self) {
        // SAFETY: as above. If the thread has ended, its tracer has to reap it.
        unsafe {
            if libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) != 0 {
                libc::waitpid(self.0, std::ptr::null_mut(), libc::__WALL);
            }
        }
    }
}
