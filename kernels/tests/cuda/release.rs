//! Arenas that give their memory back, and get it again.

use std::io::ErrorKind;

use baton_batch::{Batch, Input, TrailerWrite};
use baton_hicache::{PeerArena, Pull, Tag};
use baton_kernels::cuda::Cuda;
use baton_request::Scored;

use crate::common::{self, Model, Rig};
use crate::passes::sampled;
use crate::rig::{self, GRAPHS, counts, free_bytes, on_gpu};

/// Heads of 64 values take tensor maps on Hopper.
fn model() -> Model {
    Model::plain([32, 40, 2, 1, 64, 50]).with_capacity(|it| (it.max_rows, it.max_context) = (32, 32))
}

fn release(rig: &Rig<Cuda>) {
    // SAFETY: no step is in flight, and what these tests then ask of the arena is refused.
    rig.arenas.iter().for_each(|arena| unsafe { arena.release() }.unwrap());
}

fn resume(rig: &Rig<Cuda>) {
    rig.arenas.iter().for_each(|arena| arena.resume().unwrap());
}

/// Fills sequence 0's first page, gives it `tag`, and decodes one token.
fn answer(rig: &mut Rig<Cuda>, tag: Tag) -> Vec<Scored> {
    let chunks = vec![sampled(rig, 0, 0, Input::Known(rig.model.tokens(16, 1)))];
    let trailer_writes = vec![TrailerWrite { pages: rig.page(0, 0), rows: 16, tag }];
    let first = rig.issue(&Batch { chunks, trailer_writes, ..Batch::default() })();
    [first, rig.run(vec![sampled(rig, 0, 16, Input::Known(vec![3]))])].concat()
}

#[test]
fn a_released_arena_refuses_work_and_once_resumed_serves_the_graphs_that_it_had() {
    needs_gpu!();
    let (mut rig, tag) = (on_gpu(&model(), GRAPHS), Tag([1; 16]));
    let (expected, span) = (answer(&mut rig, tag), rig.layout(0).page_span(rig.page(0, 0)[0]));
    let page = common::read(&*rig.arenas[0], &[span]);
    resume(&rig);
    assert!(common::read(&*rig.arenas[0], &[span]) == page, "resuming an arena that is not released changed it");
    for _ in 0..2 {
        release(&rig);
        release(&rig);
        assert!(rig.refusal(vec![rig.rows(0, 0, 1)]).contains("released"));
        // SAFETY: nothing else uses the arena.
        let refusals = [unsafe { rig.arenas[0].check(&[(span, tag)]) }.err(), rig.arenas[0].share().err()];
        assert!(refusals.into_iter().all(|refusal| refusal.unwrap().to_string().contains("released")));
        resume(&rig);
        let before = counts();
        assert_eq!(answer(&mut rig, tag), expected);
        assert!(before.zip(counts()).is_none_or(|(before, after)| after.graph_launches > before.graph_launches));
        assert!(common::read(&*rig.arenas[0], &[span]) == page);
    }
}

#[test]
fn a_share_after_a_resume_gives_the_new_memory_and_an_earlier_mapping_keeps_the_old() {
    needs_gpu!();
    let (mut holder, reader) = (on_gpu(&model(), GRAPHS), on_gpu(&model(), GRAPHS));
    let map = |holder: &Rig<Cuda>| reader.arenas[0].clone().map_peer(holder.arenas[0].share().unwrap()).unwrap();
    let (to, tags) = (reader.layout(0).page_span(reader.page(0, 0)[0]), [Tag([1; 16]), Tag([2; 16])]);
    // SAFETY: nothing else uses the reader's arena.
    let has =
        |peer: &dyn PeerArena, tag| unsafe { peer.pull(&[Pull { from: to.offset, to, tag }]) }.unwrap()[0].is_ok();
    answer(&mut holder, tags[0]);
    let old = map(&holder);
    release(&holder);
    resume(&holder);
    answer(&mut holder, tags[1]);
    assert_eq!([old, map(&holder)].map(|peer| tags.map(|tag| has(&*peer, tag))), [[true, false], [false, true]]);
}

#[test]
fn releasing_frees_the_pool_and_a_resume_that_finds_no_memory_can_be_tried_again() {
    let Some((_turn, options)) = rig::gpu_to_itself() else { return };
    let (mut rig, tag) = (rig::on_gpu_with_pages(&model(), options, &[4096; 2]), Tag([1; 16]));
    let (expected, free) = (answer(&mut rig, tag), free_bytes(&rig));
    release(&rig);
    assert!(free_bytes(&rig) >= free + 4096 * (rig.layout(0).page_bytes() + rig.layout(1).page_bytes()));
    let taken = rig::take_all_but(&rig, 1 << 20);
    assert_eq!(rig.arenas[0].resume().unwrap_err().kind(), ErrorKind::OutOfMemory);
    drop(taken);
    resume(&rig);
    assert_eq!((answer(&mut rig, tag), free_bytes(&rig)), (expected, free));
}
