//! Times one row through the MTP layer, whose earlier keys and values are zeros.

use anyhow::Result;
use eitri_device::{
    Capacity, Device, KeptOutput, Links, Part, Program, Relay, RelayOffset, RowLink, Sequence, ShortHead,
};
use eitri_ir::DRAFT;
use eitri_ir::step::{Output, Step};

use super::steps::medians;

pub struct DraftPass {
    layer: Program,
    short: Option<ShortHead>,
    relay: Relay,
    hidden: Vec<f32>,
}

#[derive(Clone, Copy)]
pub struct PassSeconds {
    pub usual: f64,
    pub with_whole_head: f64,
}

impl DraftPass {
    pub fn load(device: &Device, pages: usize) -> Result<Self> {
        let layer = device.program(DRAFT, Capacity { pages, slots: 1, sequences: 1 })?;
        let hidden = vec![1.0; layer.width(Output::Hidden)];
        let shortlist = device.artifact.manifest.shortlist.as_ref();
        Ok(Self {
            layer,
            short: shortlist.map(|shortlist| ShortHead::load(device, shortlist)).transpose()?,
            relay: device.relay(size_of_val(&hidden[..]))?,
            hidden,
        })
    }

    /// `step` has one row, which asks for logits.
    pub fn time_passes(&mut self, pages: &[u32], step: &Step) -> Result<PassSeconds> {
        let part = Part { sequence: Sequence::new(pages, 0), step };
        let [usual, with_whole_head] =
            medians(|job| if job == 0 { self.with_shortlist(part) } else { self.with_whole_head(part) })?;
        Ok(PassSeconds { usual, with_whole_head })
    }

    fn with_whole_head(&mut self, part: Part) -> Result<()> {
        self.layer.want(&[Output::Top]);
        self.layer.run(&[part], &[&self.hidden], None)
    }

    fn with_shortlist(&mut self, part: Part) -> Result<()> {
        let Some(short) = &mut self.short else { return self.with_whole_head(part) };
        let link = RowLink { row: 0, offset: RelayOffset(0) };
        let kept = [KeptOutput { output: Output::Hidden, link }];
        let headless = Step::chain(part.step.committed, &[part.step.rows[0].token], false);
        self.layer.want(&[]);
        let links = Links { kept: &kept, ..Links::to(&mut self.relay) };
        self.layer.run(&[Part { step: &headless, ..part }], &[&self.hidden], Some(links))?;
        short.program.run(&[part], &[], Some(Links { inputs: &[link], ..Links::to(&mut self.relay) }))
    }
}
