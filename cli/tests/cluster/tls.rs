//! TLS on the API and on a router's link to its workers.

use std::path::Path;

use baton_server::Trust;
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};

use crate::harness::{Api, Process, baton, bits, eventually, fixture, prompt, sampled};

fn params(name: &str, is_authority: bool) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = if is_authority { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::NoCa };
    params
}

/// Writes a new authority to `ca`, and the certificate and key that it has issued for `name` to `cert` and `key`.
fn issue(folder: &Path, name: &str) {
    let (own, key, authority) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap(), params("ca", true));
    std::fs::write(folder.join("ca"), authority.self_signed(&own).unwrap().pem()).unwrap();
    let certificate = params(name, false).signed_by(&key, &Issuer::new(authority, own)).unwrap();
    std::fs::write(folder.join("cert"), certificate.pem()).unwrap();
    std::fs::write(folder.join("key"), key.serialize_pem()).unwrap();
}

fn serving(folder: &Path) -> String {
    format!("--ssl-certfile {0}/cert --ssl-keyfile {0}/key", folder.display())
}

async fn start(command: &str, flags: &str) -> Process {
    Process::listening(&mut crate::harness::server(command, &fixture("tiny-llama3"), flags)).await
}

/// Whether `baton status`, on a new connection, accepts the server, and what it says.
fn status(url: &str, authorities: &Path) -> (bool, String) {
    let output = baton("status --url").arg(url).arg("--ssl-ca-certs").arg(authorities).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn a_cluster_serves_only_tls_and_takes_a_new_certificate_but_not_a_broken_one() {
    let folder = tempfile::tempdir().unwrap();
    let [authority, old_authority, key] = ["ca", "old", "key"].map(|name| folder.path().join(name));
    issue(folder.path(), "127.0.0.1");
    let cluster = start("up", &serving(folder.path())).await;
    let client = Api::trusting(cluster.url(), &Trust::load(Some(&authority)).unwrap());
    let body = sampled(&prompt(1, 100), 300);
    assert_eq!(bits(&client.generate(&body).await), bits(&client.worker_api("decode").await.generate(&body).await));
    let (code, reply) = Api::new(cluster.url().replace("https", "http")).post("/generate", &body).await;
    assert!(code == 403 && reply.to_string().contains("https://"), "{reply}");

    std::fs::copy(&authority, &old_authority).unwrap();
    std::fs::write(&key, KeyPair::generate().unwrap().serialize_pem()).unwrap();
    eventually("it has seen the key", async || {
        assert!(status(cluster.url(), &authority).0);
        cluster.log().contains("the key does not belong")
    })
    .await;
    let stream = client.open_stream("/generate", &body).await;
    issue(folder.path(), "127.0.0.1");
    eventually("it has the new certificate", async || status(cluster.url(), &authority).0).await;
    let (is_trusted, said) = status(cluster.url(), &old_authority);
    assert!(!is_trusted && said.contains("--ssl-ca-certs"), "{said}");
    assert!(!Api::events(stream).await.is_empty());
}

#[tokio::test]
async fn a_router_checks_a_workers_authority_and_name_and_follows_its_file() {
    let (folder, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    [&folder, &other].iter().for_each(|it| issue(it.path(), "localhost"));
    let (worker, trusted) = (start("decode", &serving(folder.path())).await, other.path().join("ca"));
    let by_name = worker.url().replace("127.0.0.1", "localhost");
    let route = async |flags: String| {
        Process::listening(baton(&format!("route --port 0 {flags} --ssl-ca-certs")).arg(&trusted)).await
    };
    let fails_for = async |router: &Process, cause: &str| {
        eventually(cause, async || router.workers().await.iter().any(|it| it["error"].to_string().contains(cause)))
            .await;
    };
    let discovering = route(format!("--discover decode={by_name}")).await;
    fails_for(&discovering, "invalid peer certificate").await;
    std::fs::copy(folder.path().join("ca"), &trusted).unwrap();
    eventually("it trusts the worker", async || discovering.get("/health").await.0 == 200).await;
    discovering.generate(&sampled(&prompt(1, 100), 4)).await;
    fails_for(&route(format!("--decode {}", worker.url())).await, "not valid for name").await;
    fails_for(&route(format!("--decode {}", by_name.replace("https", "http"))).await, "speaks TLS").await;
}

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_for_its_own_name_and_dates_however_its_file_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (name, year, is_trusted) in [("127.0.0.1", 4000, true), ("other.test", 4000, false), ("127.0.0.1", 2000, false)]
    {
        let (key, mut params) = (KeyPair::generate().unwrap(), params(name, true));
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let both = format!("\u{feff}{}{}", key.serialize_pem(), params.self_signed(&key).unwrap().pem());
        std::fs::write(&file, Vec::from_iter(both.replace('\n', " \r\n").encode_utf16().flat_map(u16::to_le_bytes)))
            .unwrap();
        let worker = start("decode", &format!("--ssl-certfile {}", file.path().display())).await;
        assert_eq!(status(worker.url(), file.path()).0, is_trusted, "{name} until {year}");
    }
}

#[test]
fn a_bad_certificate_or_key_stops_the_start_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    issue(folder.path(), "localhost");
    for (chain, key, cause) in [
        ("absent", "key", "No such file"),
        ("key", "cert", "no whole certificate"),
        ("cert", "cert", "no private key"),
        ("ca", "key", "does not belong"),
        ("cert", ".", "not a regular file"),
    ] {
        let flags = format!("up --port 0 --ssl-certfile {0}/{chain} --ssl-keyfile {0}/{key}", folder.path().display());
        let said = Process::refusal(&flags, &fixture("tiny-llama3"));
        assert!(said.contains(cause), "{said}");
    }
}
