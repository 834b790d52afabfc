//! A back end that is given an image of its packed weights computes from that alone.

use std::collections::HashSet;

use baton_kernels::cpu::{Cpu, CpuOptions, Image, Isa};
use baton_program::{Dtype, Quantizer, Split, Tensor, WeightError, WeightSource};
use memmap2::MmapMut;

use crate::common::{FAMILIES, Model, QUANTIZATIONS, Rig};
use crate::passes::Text;
use crate::rig::paths;

fn options(isa: Isa) -> CpuOptions {
    CpuOptions { threads: 2, spin: false, isa: Some(isa) }
}

/// The layout and the bytes of a model's image.
fn pack(model: &Model, isa: Isa) -> (String, Vec<u8>) {
    let (mut layout, mut bytes) = (String::new(), Vec::new());
    let opened = Cpu::with_image(model.program.clone(), model, model.capacity, options(isa), &mut |mut packer| {
        layout = packer.layout();
        packer.write(&mut bytes).unwrap();
        Ok(None)
    });
    opened.map(|_| (layout, bytes)).unwrap()
}

struct OnlyVectors<'a>(&'a Model);

impl WeightSource for OnlyVectors<'_> {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, WeightError> {
        let mut parts = self.0.program.vectors.iter().flat_map(|vector| &vector.parts);
        assert!(parts.any(|part| part.name == name), "{name} was read again");
        self.0.tensor(name, shape)
    }
}

#[test]
fn an_image_that_cannot_be_written_to_gives_the_bits_of_the_reference_in_every_format() {
    for (index, family) in FAMILIES.into_iter().enumerate() {
        let formats = QUANTIZATIONS.into_iter().map(Some).chain([None; 2]).cycle().skip(index).step_by(3).take(7);
        let dtype = [Dtype::Bf16, Dtype::F16][index % 2];
        let model = Model::of(family, [72, 40, 3, 1, 34, 33], 2, dtype, Some(9)).with_formats(formats);
        let text = Text::new(&model, 12, 0);
        for isa in paths() {
            let (layout, bytes) = pack(&model, isa);
            let open = |program| {
                Cpu::with_image(program, &OnlyVectors(&model), model.capacity, options(isa), &mut |packer| {
                    assert_eq!(packer.layout(), layout);
                    let mut memory = MmapMut::map_anon(bytes.len()).unwrap();
                    memory.copy_from_slice(&bytes);
                    // SAFETY: a packer of this layout wrote the bytes.
                    Ok(Some(unsafe { Image::new(memory.make_read_only().unwrap()) }))
                })
            };
            text.check(&mut Rig::new(&model, open), [1, 11], &format!("{family} on {isa}"));
        }
    }
}

#[test]
fn images_that_differ_have_different_layouts() {
    let whole = Model::plain([64, 64, 2, 2, 32, 64]);
    let mut models = Vec::from_iter((0..2).map(|rank| whole.of_rank(Split { tp: 2, pp: 1, rank })));
    for quantizer in Quantizer::NAMED {
        models.push(whole.clone());
        models.last_mut().unwrap().program.quantize(quantizer);
    }
    models.push(whole);
    let images: HashSet<_> = models.iter().flat_map(|model| paths().into_iter().map(|isa| pack(model, isa))).collect();
    let layouts: HashSet<_> = images.iter().map(|(layout, _)| layout).collect();
    assert!(layouts.len() == images.len() && layouts.len() >= models.len());
}
