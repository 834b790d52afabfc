//! The part of a page that one rank holds, its name, and when parts add up to a page.

use std::fmt;
use std::ops::Range;

use baton_hicache::{Layout, MAX_GROUPS, PerGroup};

/// The name of the part that is a whole page.
const WHOLE: &str = "all";

/// Those of a group's layers whose numbers are in `layers`, by the KV heads `heads`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rectangle {
    layers: Range<u32>,
    heads: Range<u32>,
}

/// Which tiles of a page an object holds. Its name says so, which lets a listing stand for a manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Whole,
    Share(PerGroup<Rectangle>),
}

impl Part {
    /// The part that is laid out as `own`, if that is a rectangle in each group of `model`.
    pub fn of(own: &[Layout], model: &[Layout]) -> Option<Self> {
        let rectangle = |layout: &Layout| Rectangle {
            layers: layout.layers.first().map_or(0, |&first| first)..layout.layers.last().map_or(0, |last| last + 1),
            heads: layout.heads.clone(),
        };
        let part = if own == model { Self::Whole } else { Self::Share(own.iter().map(rectangle).collect()) };
        (part.layouts(model)?.as_slice() == own).then_some(part)
    }

    /// Reads a name, in the one spelling that `Display` writes.
    pub fn parse(name: &str) -> Option<Self> {
        if name == WHOLE {
            return Some(Self::Whole);
        }
        let range = |text: &str| {
            let (start, end) = text.split_once('-')?;
            Some(start.parse().ok()?..end.parse().ok()?)
        };
        let rectangle = |text: &str| {
            let (layers, heads) = text.strip_prefix('l')?.split_once('h')?;
            Some(Rectangle { layers: range(layers)?, heads: range(heads)? })
        };
        let part = Self::Share(name.split('_').take(MAX_GROUPS).map(rectangle).collect::<Option<_>>()?);
        (part.to_string() == name).then_some(part)
    }

    /// How it is laid out, unless it cannot be a part of `model`.
    pub fn layouts(&self, model: &[Layout]) -> Option<PerGroup<Layout>> {
        let Self::Share(rectangles) = self else { return Some(model.iter().cloned().collect()) };
        let cut = |(Rectangle { layers, heads }, group): (&Rectangle, &Layout)| {
            (group.heads.start <= heads.start && heads.start <= heads.end && heads.end <= group.heads.end).then(|| {
                let layers = group.layers.iter().copied().filter(|layer| layers.contains(layer)).collect();
                Layout { layers, heads: heads.clone(), ..*group }
            })
        };
        if rectangles.len() == model.len() { rectangles.iter().zip(model).map(cut).collect() } else { None }
    }

    fn holds(&self, (group, layer, head): (usize, u32, u32)) -> bool {
        let Self::Share(rectangles) = self else { return true };
        rectangles[group].layers.contains(&layer) && rectangles[group].heads.contains(&head)
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Share(rectangles) = self else { return f.write_str(WHOLE) };
        rectangles.iter().enumerate().try_for_each(|(group, Rectangle { layers, heads })| {
            let joint = if group == 0 { "" } else { "_" };
            write!(f, "{joint}l{}-{}h{}-{}", layers.start, layers.end, heads.start, heads.end)
        })
    }
}

/// Some of `parts` that between them hold every tile of `wanted`, if there are such.
pub(crate) fn cover<'a>(parts: &'a [Part], wanted: &[Layout], model: &[Layout]) -> Option<Vec<&'a Part>> {
    if let Some(whole) = parts.iter().find(|part| **part == Part::Whole) {
        return Some(vec![whole]);
    }
    let usable: Vec<&Part> = parts.iter().filter(|part| part.layouts(model).is_some()).collect();
    let mut chosen: Vec<&Part> = Vec::new();
    for (group, layout) in wanted.iter().enumerate() {
        for tile in layout.layers.iter().flat_map(|&layer| layout.heads.clone().map(move |head| (group, layer, head))) {
            if !chosen.iter().any(|part| part.holds(tile)) {
                chosen.push(usable.iter().find(|part| part.holds(tile))?);
            }
        }
    }
    Some(chosen)
}

/// Bytes of the tiles of a part that is laid out as `layouts`.
pub(crate) fn tiles_bytes(layouts: &[Layout]) -> usize {
    layouts.iter().map(Layout::page_bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(layers: &[u32], heads: Range<u32>) -> Layout {
        Layout { page_tokens: 2, head_dim: 8, layers: layers.into(), heads }
    }

    #[test]
    fn a_part_has_one_name() {
        let model = [layout(&[0, 2, 4], 0..3), layout(&[1, 3], 0..3)];
        let part = Part::of(&[layout(&[4], 1..3), layout(&[], 1..3)], &model).unwrap();
        assert_eq!(part.to_string(), "l4-5h1-3_l0-0h1-3");
        assert_eq!(Part::parse("l4-5h1-3_l0-0h1-3"), Some(part));
        for name in ["", "l04-5h1-3", "l+4-5h1-3", "l4-5", "l4-5h1-3.tmp", "l0-1h0-1_l0-1h0-1_l0-1h0-1"] {
            assert_eq!(Part::parse(name), None, "{name}");
        }
    }

    #[test]
    fn only_a_rectangle_of_the_model_is_a_part() {
        let model = [layout(&[0, 1, 2], 0..3)];
        assert_eq!(Part::of(&model, &model), Some(Part::Whole));
        assert_eq!(Part::of(&[layout(&[0, 2], 0..3)], &model), None);
        assert_eq!(Part::of(&[layout(&[0], 2..4)], &model), None);
    }

    #[test]
    fn parts_that_do_not_fit_the_model_cover_nothing() {
        let model = [layout(&[0], 0..2), layout(&[1], 0..2)];
        let parts = ["l0-9h0-2", "l0-9h0-3_l0-9h0-3"].map(|name| Part::parse(name).unwrap());
        assert_eq!(cover(&parts, &model, &model), None);
    }
}
