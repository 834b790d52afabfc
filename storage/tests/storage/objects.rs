//! Direct access to a store's objects, bypassing Baton, by the names that `docs/storage.md` gives.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;

use baton_hicache::PageKey;
use baton_storage::{Location, Scrubbed, StorageError};

use crate::stores::{Kind, Store};

pub fn hex(key: &PageKey) -> String {
    key.as_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Store {
    pub fn location(&self) -> Location {
        Location::new(&self.address(), self.variables()).unwrap()
    }

    pub fn scrub(&self) -> Result<Scrubbed, StorageError> {
        tokio::runtime::Runtime::new().unwrap().block_on(baton_storage::scrub(&self.location()))
    }

    pub fn get(&self, key: &PageKey, part: &str) -> Option<Vec<u8>> {
        match self.kind {
            Kind::Folder => fs::read(self.path(key, part)).ok(),
            Kind::Redis => self.redis("HGET", key, part, None),
            Kind::S3 => self.s3("GET", key, part, &[]),
        }
    }

    pub fn put(&self, key: &PageKey, part: &str, object: &[u8]) {
        match self.kind {
            Kind::Folder => {
                fs::create_dir_all(self.path(key, part).parent().unwrap()).unwrap();
                fs::write(self.path(key, part), object).unwrap();
            }
            Kind::Redis => self.redis("HSET", key, part, Some(object)),
            Kind::S3 => drop(self.s3("PUT", key, part, object).unwrap()),
        }
    }

    pub fn delete(&self, key: &PageKey, part: &str) {
        match self.kind {
            Kind::Folder => fs::remove_file(self.path(key, part)).unwrap(),
            Kind::Redis => self.redis("HDEL", key, part, None),
            Kind::S3 => drop(self.s3("DELETE", key, part, &[]).unwrap()),
        }
    }

    pub fn path(&self, key: &PageKey, part: &str) -> PathBuf {
        let name = if part == "all" { format!("{}.kv", hex(key)) } else { format!("{}.parts/{part}.kv", hex(key)) };
        self.folder().join(name)
    }

    fn redis<T: redis::FromRedisValue>(&self, verb: &str, key: &PageKey, part: &str, object: Option<&[u8]>) -> T {
        let client = redis::Client::open(self.address()).unwrap();
        let mut connection = client.get_connection().unwrap();
        redis::cmd(verb).arg(format!("baton:page:{}", hex(key))).arg(part).arg(object).query(&mut connection).unwrap()
    }

    /// The body of the answer, if that is a success.
    fn s3(&self, verb: &str, key: &PageKey, part: &str, body: &[u8]) -> Option<Vec<u8>> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        let path = format!("/baton/{}/{}/{part}.kv", self.name(), hex(key));
        let head = format!("{verb} {path} HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).unwrap();
        let body_at = answer.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4;
        answer["HTTP/1.0 ".len()..].starts_with(b"2").then(|| answer.split_off(body_at))
    }
}
