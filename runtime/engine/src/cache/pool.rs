//! Numbered pieces of device memory, with a count of who holds each.

pub struct Pool {
    references: Vec<u32>,
    /// How often each has been taken.
    generations: Vec<u32>,
    /// The one that was freed last is taken next, so that the least memory is ever touched.
    free: Vec<u32>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { references: vec![0; size], generations: vec![0; size], free: (0..size as u32).rev().collect() }
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn generation(&self, id: u32) -> u32 {
        self.generations[id as usize]
    }

    pub fn take(&mut self) -> Option<u32> {
        let id = self.free.pop()?;
        self.retain(id);
        self.generations[id as usize] = self.generation(id).wrapping_add(1);
        Some(id)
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
