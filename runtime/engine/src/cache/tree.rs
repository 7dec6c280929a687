//! A radix tree over the symbols of tokens, whose nodes hold KV pages and snapshots.
//!
//! A node holds every page that its tokens lie in. A page that it shares with its parent also has
//! the slots before the node's, so along a path the deeper node's page serves for both.

use eitri_chat::common_prefix;
use eitri_ir::step::PAGE_TOKENS;

use super::Symbol;
use super::pool::Pool;

pub type NodeId = usize;
pub const ROOT: NodeId = 0;

/// The state after a node's last token that KV pages cannot give back.
pub struct Snapshot {
    pub slot: u32,
    /// The last token's hidden vector, which the MTP layer goes on from.
    pub hidden: Vec<f32>,
    /// About how many tokens of work it saves the request that it is kept for.
    pub worth: f32,
    pub role: Role,
}

/// What a snapshot is kept for.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// More than one continuation is expected to start here, as after a system prompt.
    Shared,
    /// It is where one conversation's next turn is expected to resume.
    Latest,
    /// Its conversation has a later snapshot.
    Superseded,
}

#[derive(Default)]
pub struct Node {
    parent: NodeId,
    children: Vec<NodeId>,
    start: usize,
    tokens: Vec<Symbol>,
    pub pages: Vec<u32>,
    pub snapshot: Option<Snapshot>,
    pub last_used: u64,
}

impl Node {
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    pub fn is_leaf(&self) -> bool {
        self.children.is_empty()
    }
}

/// A node without tokens is the root, or free.
pub struct Tree {
    pub nodes: Vec<Node>,
    pub pages: Pool,
}

impl Tree {
    pub fn new(pages: usize) -> Self {
        Self { nodes: vec![Node::default()], pages: Pool::new(pages) }
    }

    pub fn live(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().filter(|(_, node)| !node.tokens.is_empty())
    }

    /// The nodes that spell the longest known prefix of `tokens`, from the root on. A node that
    /// goes beyond that prefix is split first.
    pub fn descend(&mut self, tokens: &[Symbol]) -> Vec<NodeId> {
        let mut path = vec![ROOT];
        let mut at = ROOT;
        loop {
            let rest = &tokens[self.nodes[at].end()..];
            let mut children = self.nodes[at].children.iter();
            let Some(&child) = children.find(|&&child| rest.first() == self.nodes[child].tokens.first())
            else {
                return path;
            };
            let shared = common_prefix(&self.nodes[child].tokens, rest);
            at = if shared < self.nodes[child].tokens.len() { self.split(child, shared) } else { child };
            path.push(at);
        }
    }

    pub fn page_table(&self, path: &[NodeId]) -> Vec<u32> {
        let mut table = vec![];
        for node in path.iter().map(|&id| &self.nodes[id]) {
            table.truncate(node.start / PAGE_TOKENS);
            table.extend(&node.pages);
        }
        table
    }

    /// Adds what the tree lacks of a sequence, and returns the sequence's path.
    pub fn insert(&mut self, tokens: &[Symbol], pages: &[u32]) -> Vec<NodeId> {
        let mut path = self.descend(tokens);
        let parent = path[path.len() - 1];
        let start = self.nodes[parent].end();
        if start < tokens.len() {
            let pages = pages[start / PAGE_TOKENS..tokens.len().div_ceil(PAGE_TOKENS)].to_vec();
            for &page in pages.iter() {
                self.pages.retain(page);
            }
            let leaf =
                self.add(Node { parent, start, tokens: tokens[start..].into(), pages, ..Node::default() });
            self.nodes[parent].children.push(leaf);
            path.push(leaf);
        }
        path
    }

    /// Makes the nodes of a path hold `copy` wherever they held `page`.
    pub fn replace_page(&mut self, path: &[NodeId], page: u32, copy: u32) {
        for &id in path {
            if let Some(last) = self.nodes[id].pages.last_mut().filter(|last| **last == page) {
                *last = copy;
                self.pages.retain(copy);
                self.pages.release(page);
            }
        }
    }

    /// Takes the last page from a leaf that has no snapshot, and the leaf too if that was its only one.
    pub fn trim(&mut self, leaf: NodeId) {
        let node = &mut self.nodes[leaf];
        if let Some(page) = node.pages.pop() {
            self.pages.release(page);
        }
        let end = (node.start / PAGE_TOKENS + node.pages.len()) * PAGE_TOKENS;
        node.tokens.truncate(end.saturating_sub(node.start));
        if node.tokens.is_empty() {
            let parent = std::mem::take(node).parent;
            self.nodes[parent].children.retain(|&child| child != leaf);
        }
    }

    /// Gives a node's first `len` tokens to a new parent, which it returns.
    fn split(&mut self, id: NodeId, len: usize) -> NodeId {
        let node = &mut self.nodes[id];
        let start = node.start;
        let cut = node.start + len;
        let first_page = node.start / PAGE_TOKENS;
        let tokens = node.tokens.drain(..len).collect();
        let pages = node.pages[..cut.div_ceil(PAGE_TOKENS) - first_page].to_vec();
        node.pages.drain(..cut / PAGE_TOKENS - first_page);
        node.start = cut;
        if !cut.is_multiple_of(PAGE_TOKENS) {
            self.pages.retain(node.pages[0]);
        }
        let parent = node.parent;
        let last_used = node.last_used;
        let upper =
            self.add(Node { parent, children: vec![id], start, tokens, pages, snapshot: None, last_used });
        self.nodes[id].parent = upper;
        for child in self.nodes[parent].children.iter_mut().filter(|child| **child == id) {
            *child = upper;
        }
        upper
    }

    fn add(&mut self, node: Node) -> NodeId {
        if let Some(free) = (ROOT + 1..self.nodes.len()).find(|&id| self.nodes[id].tokens.is_empty()) {
            self.nodes[free] = node;
            return free;
        }
        self.nodes.push(node);
        self.nodes.len() - 1
    }
}
