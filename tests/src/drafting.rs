//! What the parts of drafting must do on every target.

use std::path::Path;

use eitri_device::{Capacity, Device, Part, Place, Program, Sequence, ShortHead};
use eitri_ir::artifact::Artifact;
use eitri_ir::step::{Output, Step, Top};
use eitri_ir::{DRAFT, WHOLE_HEAD};

use crate::random;
use crate::runners::{Compiled, Runner};

/// The head's best tokens go to scattered places of the shortlist, where they must have the same logits.
pub fn listed_tokens_have_the_whole_heads_logits(artifact: &Path) {
    let device = Device::open(Artifact::open(artifact).unwrap(), None).unwrap();
    let shortlist = device.artifact.manifest.shortlist.as_ref().unwrap();
    let mut whole = device.program(WHOLE_HEAD, Capacity::STATELESS).unwrap();
    let mut short = ShortHead::load(&device, shortlist).unwrap();
    let width = whole.plan().inputs[0].words;
    for hidden in random::rows(&mut random::seeded("shortlist"), 3, width) {
        let best = |head: &mut Program| {
            head.step(Sequence::new(&[], 0), &Step::chain(0, &[0], true), &[&hidden]).unwrap();
            let top = Top::from_words(head.output(0).next().unwrap());
            (top.tokens.to_vec(), top.logits.to_vec())
        };
        let (tokens, logits) = best(&mut whole);
        let worse = (0..).find(|token| !tokens.contains(token)).unwrap();
        let places: Vec<u32> = (0..tokens.len())
            .map(|rank| ((rank * 151 + tokens[0] as usize) % shortlist.places) as u32)
            .collect();
        for place in 0..shortlist.places {
            let rank = places.iter().position(|&listed| listed as usize == place);
            short.put(place, rank.map_or(worse, |rank| tokens[rank]));
        }
        short.send().unwrap();
        assert_eq!(best(&mut short.program), (places, logits));
    }
}

pub fn a_step_that_wants_nothing_writes_the_same_keys_and_values(artifact: &Path) {
    let [mut whole, mut cut] = [(); 2].map(|()| Compiled::load(artifact, DRAFT, 1));
    cut.program.want(&[]);
    let mut source = random::seeded("keys");
    let mut committed = 0;
    for rows in [100, 27] {
        let tokens: Vec<u32> = (5..).take(rows).collect();
        let hidden = random::rows(&mut source, rows, whole.program.width(Output::Hidden));
        whole.step(&Step::chain(committed, &tokens, true), std::slice::from_ref(&hidden));
        let sequence = Sequence::new(&cut.pages, Compiled::SLOT);
        let part = Part { sequence, step: &Step::chain(committed, &tokens, false) };
        cut.program.run(&[part], &[&hidden.concat()], None).unwrap();
        committed += rows;
    }
    let [expected, actual] = [whole, cut].map(|mut runner| {
        let mut bytes = vec![];
        for &page in &runner.pages[..2] {
            runner.program.read(Place::Page(page), &mut bytes).unwrap();
        }
        bytes
    });
    assert!(actual == expected && expected.iter().filter(|&&byte| byte != 0).count() > expected.len() / 2);
}
