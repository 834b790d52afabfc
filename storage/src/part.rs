//! The part of a page that one rank holds: its name in a store, and when parts add up to a page.

use std::fmt;
use std::ops::Range;

use baton_hicache::Layout;

/// The name of the part that is a whole page.
const WHOLE: &str = "all";

/// Which tiles of a page an object holds. The object's name says so, so a listing serves as a manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Whole,
    /// The tiles of the group's layers that are in `layers`, for the KV heads in `heads`.
    Shard {
        layers: Range<u32>,
        heads: Range<u32>,
    },
}

impl Part {
    /// The part that is laid out as `own`, if that is a rectangle of `model`.
    pub fn of(own: &Layout, model: &Layout) -> Option<Self> {
        let part = if own == model { Self::Whole } else { Self::around(own) };
        (part.layout(model)? == *own).then_some(part)
    }

    /// The smallest shard that holds every tile of `layout`.
    pub fn around(layout: &Layout) -> Self {
        let ends = layout.layers.first().zip(layout.layers.last());
        let layers = ends.map_or(0..0, |(&first, last)| first..last.saturating_add(1));
        Self::Shard { layers, heads: layout.heads.clone() }
    }

    /// Parses a name. Only the spelling that `Display` writes is accepted.
    pub fn parse(name: &str) -> Option<Self> {
        if name == WHOLE {
            return Some(Self::Whole);
        }
        let range = |text: &str| {
            let (start, end) = text.split_once('-')?;
            Some(start.parse().ok()?..end.parse().ok()?)
        };
        let (layers, heads) = name.strip_prefix('l')?.split_once('h')?;
        let part = Self::Shard { layers: range(layers)?, heads: range(heads)? };
        (part.to_string() == name).then_some(part)
    }

    /// The part's layout, or `None` if it cannot be a part of `model`.
    pub fn layout(&self, model: &Layout) -> Option<Layout> {
        let Self::Shard { layers, heads } = self else { return Some(model.clone()) };
        (model.heads.start <= heads.start && heads.start <= heads.end && heads.end <= model.heads.end).then(|| {
            let layers = model.layers.iter().copied().filter(|layer| layers.contains(layer)).collect();
            Layout { layers, heads: heads.clone(), ..*model }
        })
    }

    fn holds(&self, layer: u32, head: u32) -> bool {
        let Self::Shard { layers, heads } = self else { return true };
        layers.contains(&layer) && heads.contains(&head)
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Shard { layers, heads } = self else { return f.write_str(WHOLE) };
        write!(f, "l{}-{}h{}-{}", layers.start, layers.end, heads.start, heads.end)
    }
}

/// A subset of `parts` that holds every tile of `wanted`, if there is one.
pub(crate) fn cover<'a>(parts: &'a [Part], wanted: &Layout, model: &Layout) -> Option<Vec<&'a Part>> {
    if let Some(whole) = parts.iter().find(|part| **part == Part::Whole) {
        return Some(vec![whole]);
    }
    let usable: Vec<&Part> = parts.iter().filter(|part| part.layout(model).is_some()).collect();
    let mut chosen: Vec<&Part> = Vec::new();
    for (layer, head) in wanted.layers.iter().flat_map(|&layer| wanted.heads.clone().map(move |head| (layer, head))) {
        if !chosen.iter().any(|part| part.holds(layer, head)) {
            chosen.push(usable.iter().find(|part| part.holds(layer, head))?);
        }
    }
    Some(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(layers: &[u32], heads: Range<u32>) -> Layout {
        Layout { page_tokens: 2, head_dim: 8, layers: layers.into(), heads }
    }

    #[test]
    fn a_part_has_one_name() {
        let part = Part::of(&layout(&[2, 4], 1..3), &layout(&[0, 2, 4], 0..3)).unwrap();
        assert_eq!(part.to_string(), "l2-5h1-3");
        assert_eq!(Part::parse("l2-5h1-3"), Some(part));
        for name in ["", "l04-5h1-3", "l+4-5h1-3", "l4-5", "l4-5h1-3.tmp"] {
            assert_eq!(Part::parse(name), None, "{name}");
        }
    }

    #[test]
    fn only_a_rectangle_of_the_model_is_a_part() {
        let model = layout(&[0, 1, 2], 0..3);
        assert_eq!(Part::of(&model, &model), Some(Part::Whole));
        assert_eq!(Part::of(&layout(&[0, 2], 0..3), &model), None);
        assert_eq!(Part::of(&layout(&[0], 2..4), &model), None);
    }

    #[test]
    fn a_part_that_does_not_fit_the_model_covers_nothing() {
        let model = layout(&[0], 0..2);
        assert_eq!(cover(&[Part::parse("l0-9h0-3").unwrap()], &model, &model), None);
    }
}
