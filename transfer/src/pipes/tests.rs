//! Tests the server against a peer that has the secret but sends what our client never would.

use baton_hicache::{HostArena, KvMemory, Layout};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::ClusterSecret;
use crate::quic::Quic;
use crate::tcp::Tcp;

const EXPORT: ExportId = ExportId { boot: 1, room: RoomId(1) };
const TEST_TIMEOUT: Duration = Duration::from_secs(60);
const TILE: usize = 128;
const PAGE: usize = 4 * TILE;

/// Gives `test` a way to open pipes to a server that has granted pages 1 and 2.
fn on_both_networks(test: impl Fn(&dyn Fn() -> Arc<dyn Pipe>)) {
    let layout = Layout { page_tokens: 2, head_dim: 8, layers: vec![0, 1], heads: 0..2 };
    let memory = PerGroup::from_iter([Arc::new(HostArena::new(layout, 4).unwrap()) as Arc<dyn KvMemory>]);
    let (bind, secret) = ("127.0.0.1:0".parse().unwrap(), ClusterSecret::default());
    let config = TransportConfig { bind, secret, memory, timeout: TEST_TIMEOUT };
    let server = Arc::new(Server::new(config.clone(), Delivery::OverPipe));
    server.grants.grant(EXPORT, PerGroup::from_iter([vec![PageId(1), PageId(2)]]));
    let (tcp, quic) = (Tcp::listen(&config, Arc::clone(&server)).unwrap(), Quic::listen(&config, server).unwrap());
    for network in [&tcp as &dyn Network, &quic] {
        test(&|| network.dial(network.endpoint().address).unwrap());
    }
}

fn fetch(group: usize, pages: &[u32], runs: &[(usize, usize)]) -> PageFetch {
    PageFetch { export: EXPORT, group, pages: pages.iter().copied().map(PageId).collect(), runs: runs.to_vec() }
}

fn assert_closes(pipe: &dyn Pipe) {
    let error = pipe.receive(&mut [&mut [0]], TEST_TIMEOUT).unwrap_err();
    assert_ne!(error.kind(), io::ErrorKind::TimedOut);
}

#[test]
fn a_fetch_that_strays_from_its_grant_is_refused_and_closes_the_pipe() {
    on_both_networks(|dial| {
        let top = usize::MAX - (TILE - 1);
        let runs: [&[(usize, usize)]; 8] = [
            &[],
            &[(0, 0)],
            &[(0, PAGE + TILE)],
            &[(PAGE, TILE)],
            &[(TILE, top)],
            &[(top, 2 * TILE)],
            &[(0, PAGE), (0, PAGE)],
            &[(1, TILE)],
        ];
        let whole = [(0, PAGE)];
        let others = [fetch(0, &[3], &whole), fetch(0, &[1, 1, 1], &whole), fetch(1, &[1], &whole)];
        for stray in runs.iter().map(|runs| fetch(0, &[1], runs)).chain(others) {
            let pipe = dial();
            pipe.send_frame(&fetch(0, &[2, 1], &whole)).unwrap();
            assert!(pipe.receive_frame::<bool>(TEST_TIMEOUT).unwrap());
            pipe.receive(&mut [&mut [0; 2 * PAGE]], TEST_TIMEOUT).unwrap();
            assert!(pipe.receive_frame::<bool>(TEST_TIMEOUT).unwrap());
            pipe.send_frame(&stray).unwrap();
            assert!(!pipe.receive_frame::<bool>(TEST_TIMEOUT).unwrap(), "{stray:?}");
            assert_closes(&*pipe);
        }
    });
}

#[test]
fn an_oversized_or_random_frame_closes_the_pipe() {
    on_both_networks(|dial| {
        let rng = &mut SmallRng::seed_from_u64(3);
        let random = std::iter::repeat_with(|| [&[200, 0, 0, 0], &rng.random::<[u8; 200]>()[..]].concat()).take(20);
        let oversized = [MAX_FETCH_BYTES as u32 + 1, u32::MAX].map(|len| len.to_le_bytes().to_vec());
        for frame in random.chain(oversized) {
            let pipe = dial();
            pipe.send(&[&frame]).unwrap();
            assert_closes(&*pipe);
        }
    });
}
