//! The properties of the frame parser, for the seeded test below and for the fuzz target in `transfer/fuzz`.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec;
use crate::connections::Hello;
use crate::pipes::PageFetch;
use crate::protocol::{ToDecode, ToPrefill};

/// Parses `bytes` as each kind of frame that a peer can send, and returns how many parsers accept it. Panics if a
/// parser panics, reads past its frame, or accepts a message that changes when it is encoded again.
pub fn parse_frames(bytes: &[u8]) -> usize {
    [parse::<Hello>, parse::<ToPrefill>, parse::<ToDecode>, parse::<PageFetch>]
        .iter()
        .filter(|parse| parse(bytes))
        .count()
}

fn parse<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> bool {
    let mut rest = bytes;
    let Ok(message) = codec::read::<T>(&mut rest, codec::MAX_FRAME_BYTES) else { return false };
    let declared = u32::from_le_bytes(*bytes.first_chunk().expect("a frame has a header")) as usize;
    assert_eq!(bytes.len() - rest.len(), 4 + declared);
    let frame = codec::encode(&message);
    assert!(frame.len() <= 4 + declared, "a message grew");
    let again: T = codec::read(&mut &frame[..], codec::MAX_FRAME_BYTES).expect("our own frames parse");
    assert_eq!(codec::encode(&again), frame);
    true
}

#[cfg(test)]
mod tests {
    use baton_hicache::{KeyChain, KeyRoot, Layout, PageId, PerGroup};
    use baton_request::{CachedTokens, Logprob, Namespace, PeerHint, PromptScoring, Scored};
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::Format;
    use crate::protocol::{self, Claim, Endpoint, ExportId, Holder, Offer, Ready, RoomId, TransportKind};

    /// A number of a random width, to cover every width that the encoding has.
    fn number(rng: &mut SmallRng) -> u32 {
        rng.random::<u32>() >> rng.random_range(0..32)
    }

    fn list<T>(rng: &mut SmallRng, item: impl Fn(&mut SmallRng) -> T) -> Vec<T> {
        (0..rng.random_range(0..6)).map(|_| item(rng)).collect()
    }

    fn text(rng: &mut SmallRng) -> String {
        list(rng, Rng::random::<char>).into_iter().collect()
    }

    fn holder(rng: &mut SmallRng) -> Holder {
        let endpoint = |rng: &mut SmallRng| Endpoint {
            kind: TransportKind::ALL[rng.random_range(0..TransportKind::ALL.len())],
            address: (rng.random::<[u8; 16]>(), rng.random()).into(),
        };
        let layout = Layout { page_tokens: 16, head_dim: 64, layers: list(rng, number), heads: 0..number(rng) };
        Holder { endpoints: list(rng, endpoint), layouts: PerGroup::from_iter([layout]) }
    }

    fn frame(rng: &mut SmallRng) -> Vec<u8> {
        let export = ExportId { boot: rng.random(), room: RoomId(number(rng).into()) };
        let pages = list(rng, |rng| PageId(number(rng)));
        match rng.random_range(0..8) {
            0 => codec::encode(&ToPrefill::Claim(Box::new(Claim {
                id: text(rng),
                priority: rng.random(),
                cache_share: rng.random::<bool>().then(|| rng.random()),
                prompt: list(rng, number),
                namespace: Namespace { cache_salt: text(rng), extra_key: text(rng), adapter: text(rng) },
                lineage: baton_request::Lineage(rng.random()),
                asked_tokens: list(rng, number),
                tenant_tokens: number(rng),
                have_pages: number(rng),
                scoring: rng.random::<bool>().then(|| PromptScoring { from: number(rng), top: number(rng) }),
                hint: rng.random::<bool>().then(|| PeerHint {
                    peer: (rng.random::<[u8; 4]>(), rng.random()).into(),
                    ids: list(rng, Rng::random),
                }),
            }))),
            1 => {
                let (holders, pages) = (list(rng, holder), PerGroup::from_iter([pages]));
                codec::encode(&ToDecode::Offer(Box::new(Offer {
                    export,
                    holders,
                    pages,
                    cached: CachedTokens::default(),
                    tokens_without_snapshot: 0,
                })))
            }
            2 => codec::encode(&ToDecode::Ready(Ready { pages: 0..number(rng), layers: number(rng)..number(rng) })),
            3 => {
                let other = |rng: &mut SmallRng| Logprob { id: number(rng), logprob: f32::from_bits(rng.random()) };
                let scored = |rng: &mut SmallRng| Scored {
                    id: number(rng),
                    logprob: Some(rng.random()),
                    top: list(rng, other),
                    asked: list(rng, Rng::random),
                };
                codec::encode(&ToDecode::Scores(list(rng, scored)))
            }
            4 => codec::encode(&ToDecode::Revoked(text(rng))),
            5 => codec::encode(&Hello { proof: rng.random(), format: Format::new([(&*text(rng), &*text(rng))]) }),
            6 => {
                let mut chain = KeyChain::new(&KeyRoot::new([]), &Namespace::default(), 1);
                chain.extend(&list(rng, number));
                let fetch =
                    protocol::Fetch { keys: chain.keys().to_vec(), have_pages: number(rng), boundary: number(rng) };
                codec::encode(&ToPrefill::Fetch(fetch))
            }
            _ => {
                let runs = list(rng, |rng| (number(rng) as usize, rng.random::<u64>() as usize));
                codec::encode(&PageFetch { export, group: 0, pages, runs })
            }
        }
    }

    #[test]
    fn whole_frames_parse_cut_ones_do_not_and_altered_ones_do_no_harm() {
        let (mut accepted, mut refused) = (0, 0);
        for seed in 0..4000 {
            let rng = &mut SmallRng::seed_from_u64(seed);
            let mut frame = frame(rng);
            assert!(parse_frames(&[&frame[..], b"the next frame"].concat()) > 0, "seed {seed}");
            assert_eq!(parse_frames(&frame[..rng.random_range(0..frame.len())]), 0, "seed {seed}");
            for _ in 0..4 {
                let at = rng.random_range(4..frame.len());
                match rng.random_range(0..3) {
                    0 => frame[at] ^= 1 << rng.random_range(0..8),
                    // The marker of a 64-bit number, and a huge one.
                    1 => drop(frame.splice(at..=at, [253].into_iter().chain(rng.random::<[u8; 8]>()))),
                    _ => frame.insert(at, rng.random()),
                }
                let declared = frame.len() as u32 - 4;
                frame[..4].copy_from_slice(&declared.to_le_bytes());
                let parsers =
                    std::panic::catch_unwind(|| parse_frames(&frame)).unwrap_or_else(|_| panic!("seed {seed}"));
                *(if parsers > 0 { &mut accepted } else { &mut refused }) += 1;
            }
        }
        assert!(accepted > 500 && refused > 500, "{accepted} accepted, {refused} refused");
    }
}
