//! Numbered pieces of device memory, with a count of who holds each.

pub struct Pool {
    references: Vec<u32>,
    /// The one that was freed last is taken next, so that the least memory is ever touched.
    free: Vec<u32>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { references: vec![0; size], free: (0..size as u32).rev().collect() }
    }

    pub fn size(&self) -> usize {
        self.references.len()
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().inspect(|&id| self.retain(id))
    }

    pub fn retain(&mut self, id: u32) {
        self.references[id as usize] += 1;
    }

    pub fn release(&mut self, id: u32) {
        self.references[id as usize] -= 1;
        if self.references[id as usize] == 0 {
            self.free.push(id);
        }
    }

    /// Whether `held` are exactly the references, and all else is free.
    pub fn is_held_by(&self, held: impl Iterator<Item = u32>) -> bool {
        let mut counts = vec![0; self.references.len()];
        for id in held {
            counts[id as usize] += 1;
        }
        counts == self.references && self.free.len() == counts.iter().filter(|&&count| count == 0).count()
    }
}
