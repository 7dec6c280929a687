//! What was last made of images, within a number of bytes.

use lru::LruCache;

use super::Digest;

pub struct Recent<T> {
    items: LruCache<Digest, (T, usize)>,
    bytes: usize,
    max_bytes: usize,
}

impl<T> Recent<T> {
    pub fn new(max_bytes: usize) -> Self {
        Self { items: LruCache::unbounded(), bytes: 0, max_bytes }
    }

    pub fn get(&mut self, key: &Digest) -> Option<&T> {
        self.items.get(key).map(|(item, _)| item)
    }

    /// Those that were used longest ago make room. The newest stays, however large it is.
    pub fn insert(&mut self, key: Digest, item: T, bytes: usize) {
        let replaced = self.items.put(key, (item, bytes));
        self.bytes = self.bytes + bytes - replaced.map_or(0, |(_, bytes)| bytes);
        while self.bytes > self.max_bytes && self.items.len() > 1 {
            self.bytes -= self.items.pop_lru().map_or(0, |(_, (_, bytes))| bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_go_first_and_the_newest_stays() {
        let mut recent = Recent::new(10);
        let held = |recent: &Recent<()>| recent.items.iter().map(|(key, _)| key[0]).collect::<Vec<_>>();
        for key in [1, 2, 2] {
            recent.insert([key; 32], (), 4);
        }
        recent.get(&[1; 32]);
        recent.insert([3; 32], (), 4);
        assert_eq!(held(&recent), [3, 1]);
        recent.insert([4; 32], (), 11);
        assert_eq!(held(&recent), [4]);
    }
}
