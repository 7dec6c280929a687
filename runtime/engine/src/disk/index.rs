//! Which entries the folder holds: finding the longest prefix among them, and choosing what to delete.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap, HashSet};
use std::sync::Weak;
use std::time::SystemTime;

use eitri_chat::common_prefix;
use eitri_ir::step::PAGE_TOKENS;
use ordered_float::OrderedFloat;

use super::entry::{Key, Label};
use crate::cache::Symbol;

pub struct Known {
    pub label: Label,
    pub file_bytes: usize,
    pub last_used: SystemTime,
    /// The payload, for as long as it waits to be written.
    pub unwritten: Weak<Vec<u8>>,
}

/// The entries that hold a sequence's first `len` tokens. Each has the page of its place in the list.
#[derive(Default)]
pub struct Found {
    pub len: usize,
    pub keys: Vec<Key>,
}

#[derive(Default)]
pub struct Index {
    entries: HashMap<Key, Known>,
    /// Each entry's key after its parent's, so that a parent's children lie together.
    links: BTreeSet<(Key, Key)>,
    pub used_bytes: usize,
}

impl Index {
    pub fn get_mut(&mut self, key: Key) -> Option<&mut Known> {
        self.entries.get_mut(&key)
    }

    pub fn contains(&self, key: Key) -> bool {
        self.entries.contains_key(&key)
    }

    pub fn insert(&mut self, key: Key, known: Known) {
        self.remove(key);
        self.used_bytes += known.file_bytes;
        self.links.insert((known.label.parent, key));
        self.entries.insert(key, known);
    }

    pub fn remove(&mut self, key: Key) -> Option<Known> {
        let known = self.entries.remove(&key)?;
        self.used_bytes -= known.file_bytes;
        self.links.remove(&(known.label.parent, key));
        Some(known)
    }

    fn children(&self, parent: Key) -> impl Iterator<Item = Key> {
        self.links.range((parent, Key([0; 32]))..=(parent, Key([u8::MAX; 32]))).map(|&(_, child)| child)
    }

    /// Visits each entry that may hold some of `tokens`, with the pages before it and how many of its own tokens match.
    fn walk(
        &self,
        root: Key,
        tokens: &[Symbol],
        mut visit: impl FnMut(&[Key], Key, &Label, usize),
    ) -> Vec<Key> {
        let mut pages = vec![];
        loop {
            let rest = &tokens[pages.len() * PAGE_TOKENS..];
            let mut next = None;
            for key in self.children(pages.last().copied().unwrap_or(root)) {
                let label = &self.entries[&key].label;
                let matched = common_prefix(&label.tokens, rest);
                visit(&pages, key, label, matched);
                next = next.or((matched == PAGE_TOKENS).then_some(key));
            }
            match next {
                Some(page) => pages.push(page),
                None => return pages,
            }
        }
    }

    /// The longest prefix of `tokens` that can be resumed. With `needs_snapshots` it must end with a whole tail.
    pub fn find(&self, root: Key, tokens: &[Symbol], needs_snapshots: bool) -> Found {
        let mut best = None;
        let mut len = 0;
        let mut keys = self.walk(root, tokens, |pages, key, label, matched| {
            let is_resumable = !needs_snapshots || (label.is_tail() && matched == label.tokens.len());
            if is_resumable && pages.len() * PAGE_TOKENS + matched > len {
                len = pages.len() * PAGE_TOKENS + matched;
                best = Some((pages.len(), key));
            }
        });
        let Some((depth, last)) = best else { return Found::default() };
        keys.truncate(depth);
        keys.push(last);
        Found { len, keys }
    }

    /// The tails that `tokens` go through, each with the tokens up to its end.
    pub fn tails_along(&self, root: Key, tokens: &[Symbol]) -> Vec<(Key, usize)> {
        let mut tails = vec![];
        self.walk(root, tokens, |pages, key, label, matched| {
            if label.is_tail() && matched == label.tokens.len() {
                tails.push((key, pages.len() * PAGE_TOKENS + matched));
            }
        });
        tails
    }

    /// Removes entries until at most `max_bytes` are used or none can go, and returns them. Those that save the least
    /// work for their age go first. An entry stays while another follows it, or if it is among `needed`.
    pub fn shrink(&mut self, max_bytes: usize, needed: &HashSet<Key>) -> Vec<Key> {
        let now = SystemTime::now();
        let candidate = |index: &Self, key: Key| {
            let Known { label, last_used, .. } = index.entries.get(&key)?;
            let age = now.duration_since(*last_used).unwrap_or_default();
            let value = OrderedFloat(label.worth / (1.0 + age.as_secs_f32()));
            (index.children(key).next().is_none() && !needed.contains(&key)).then_some(Reverse((value, key)))
        };
        let mut leaves: BinaryHeap<_> = self.entries.keys().filter_map(|&key| candidate(self, key)).collect();
        let mut removed = vec![];
        while self.used_bytes > max_bytes
            && let Some(Reverse((_, key))) = leaves.pop()
        {
            let parent = self.remove(key).map(|known| known.label.parent);
            leaves.extend(parent.and_then(|parent| candidate(self, parent)));
            removed.push(key);
        }
        removed
    }
}
