//! A model that caches its routes stores each token's experts, and is otherwise the same model.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use baton_batch::{Batch, TrailerWrite};
use baton_hicache::{Tag, trailer};
use baton_kernels::Backend;
use baton_program::{Op, Route};

use crate::common::{Model, Rig, read};
use crate::passes::Text;
use crate::ranks::{TWO_A_HOST, process_groups, together};
use crate::rig::{on_cpu, paths};

const TOKENS: usize = 21;
const TAG: Tag = Tag([7; 16]);

/// Each tiny checkpoint's model that has experts: a text of it, and the model with its routes cached.
fn models() -> Vec<(String, Text, Model)> {
    let with_routes = |name: String| {
        let model = Model::of_fixture(&name, false)?;
        let routed = Model::of_fixture(&name, true)?;
        Some((name, Text::new(&model, TOKENS, 0), routed))
    };
    let models = Vec::from_iter(baton_fixtures::checkpoints().into_iter().filter_map(with_routes));
    assert!(models.len() >= 13, "{}", models.len());
    models
}

/// Runs the text with few logits, and gives the finished tiles of its routes by page and layer.
fn finished_routes(mut rig: Rig<impl Backend>, text: &Text, case: &str) -> BTreeMap<(usize, u32), Vec<u8>> {
    let (program, mut tiles) = (rig.model.program.clone(), BTreeMap::new());
    let (group, is_last_stage) = (program.routes().unwrap().group, program.split.next().is_none());
    for (rows, page) in [(0..7, None), (7..8, None), (8..16, Some(0)), (16..TOKENS, Some(1))] {
        let (chunk, mut expected) = text.chunk(&rig, 0, rows.clone(), 6);
        expected.retain(|_| is_last_stage);
        let write = |page| TrailerWrite { pages: rig.page(0, page), rows: (rows.end - 16 * page) as u32, tag: TAG };
        let batch = Batch { chunks: vec![chunk], trailer_writes: Vec::from_iter(page.map(write)), ..Batch::default() };
        // A tile is read when its layer is announced, as a hand-off would read it.
        let (arena, seen) = (Arc::clone(&rig.arenas[group]), Arc::new(Mutex::new(BTreeMap::new())));
        let (written, tiles_seen) = (page.map(|page| rig.page(0, page)[group]), Arc::clone(&seen));
        let progress = move |done: u32| {
            let (layout, Some(page)) = (arena.layout(), written) else { return };
            let bytes = read(&*arena, &[layout.page_span(page)]);
            for (&layer, tile) in layout.layers.iter().zip(bytes.chunks(layout.tile_bytes())).filter(|it| *it.0 < done)
            {
                assert_eq!(trailer::check(layout, TAG, layout.layer_offset(layer).unwrap(), tile), Ok(()));
                tiles_seen.lock().unwrap().entry(layer).or_insert(tile.to_vec());
            }
        };
        let case = format!("{case}, rows {rows:?}");
        rig.backend.step(&batch, Box::new(progress), Box::new(move |scored| assert!(scored == Ok(expected), "{case}")));
        tiles.extend(seen.lock().unwrap().iter().map(|(&layer, tile)| ((page.unwrap(), layer), tile.clone())));
    }
    assert_eq!(tiles.len(), 2 * program.caches[group].layers.len(), "{case}");
    tiles
}

#[test]
fn every_family_with_experts_keeps_its_bits_and_stores_the_same_routes_on_every_path_and_under_any_split() {
    for (name, text, mut model) in models() {
        let whole = finished_routes(Rig::reference(&model), &text, &name);
        for isa in paths() {
            assert!(finished_routes(on_cpu(&model, isa, 2, 16), &text, &name) == whole, "{name} on {isa}");
        }
        for (tp, ep, pp) in [(2, 1, 1), (2, 2, 2), (1, 1, 2)] {
            model.parallelism.ep = ep;
            let case = format!("{name}, TP {tp}, EP {ep}, PP {pp}");
            let ranks =
                together(&model, process_groups(tp, pp, TWO_A_HOST), |rig, _| finished_routes(rig, &text, &case));
            assert!(ranks.iter().flatten().all(|(place, tile)| *tile == whole[place]), "{case}");
            assert_eq!(ranks.iter().flatten().count(), tp * whole.len(), "{case}");
        }
    }
}

#[test]
fn a_tile_has_the_experts_that_its_layer_ran_for_each_token_and_then_zeros() {
    for (name, text, model) in models() {
        let (routes, isa) = (model.program.routes().unwrap(), *paths().last().unwrap());
        let tiles = finished_routes(on_cpu(&model, isa, 2, 16), &text, &name);
        for (index, op) in model.program.ops.iter().enumerate() {
            let &Op::Route(Route { output, store, top_k, .. }) = op else { continue };
            let mut rig = on_cpu(&model, isa, 2, 16);
            rig.backend.select_ops(&Vec::from_iter(0..=index));
            rig.run(vec![text.chunk(&rig, 0, 0..TOKENS, 1).0]);
            let (chosen, layer) = (rig.backend.read(output, TOKENS).unwrap(), store.unwrap().layer);
            for (token, chosen) in chosen.chunks(Route::width(top_k)).enumerate() {
                let stored = routes.experts(&tiles[&(token / 16, layer)], token % 16);
                assert!(stored.map(f32::from).eq(chosen[..top_k].iter().copied()), "{name}, layer {layer}, {token}");
            }
            let rows = tiles[&(1, layer)].chunks(routes.token_bytes()).take(16);
            let used = |row| if row < TOKENS - 16 { 2 * top_k } else { 0 };
            assert!(rows.enumerate().all(|(row, bytes)| bytes[used(row)..].iter().all(|&byte| byte == 0)), "{name}");
        }
    }
}
