//! Places a graph's blocks side by side in rows that are given, and routes its edges between them.
//!
//! An edge has a place of its own in each row that it passes, so none runs behind a block. Sweeps
//! then sort each row by where its places' neighbours lie, as Sugiyama's method does. Graph layout crates
//! choose the rows themselves, and here each row must line up with the fused op beside it.

use serde::Serialize;

const GAP: f32 = 10.0;
const SWEEPS: usize = 5;

#[derive(Default, Serialize)]
pub struct Block {
    pub op: String,
    /// The note gives the op's weight, its format or its rules.
    pub note: String,
    pub results: Vec<String>,
    pub is_fused: bool,
    pub top: usize,
    pub height: usize,
    pub width: usize,
    /// This is measured from the middle of the drawing. [`Drawing::of`] sets it.
    pub middle: f32,
    /// The blocks that it reads, which lie higher.
    #[serde(skip)]
    pub sources: Vec<usize>,
}

#[derive(Serialize)]
pub struct Drawing {
    pub blocks: Vec<Block>,
    /// All the edges are one SVG path.
    edges: String,
}

/// The first places are the blocks'. The rest have no width, and carry an edge.
struct Place {
    row: usize,
    width: f32,
    middle: f32,
}

impl Drawing {
    /// Blocks of the same top make a row.
    pub fn of(mut blocks: Vec<Block>) -> Self {
        let mut spans: Vec<[usize; 2]> =
            blocks.iter().map(|block| [block.top, block.top + block.height]).collect();
        spans.sort();
        spans.dedup();
        let row_of = |block: &Block| spans.partition_point(|&[top, _]| top < block.top);
        let mut places: Vec<Place> = blocks
            .iter()
            .map(|block| Place { row: row_of(block), width: block.width as f32, middle: 0.0 })
            .collect();
        let mut links = vec![];
        for (reader, block) in blocks.iter().enumerate() {
            for mut above in block.sources.iter().copied() {
                for row in places[above].row + 1..row_of(block) {
                    links.push([std::mem::replace(&mut above, places.len()), places.len()]);
                    places.push(Place { row, width: 0.0, middle: 0.0 });
                }
                links.push([above, reader]);
            }
        }

        for sweep in 0..SWEEPS {
            for step in 0..spans.len() {
                let (row, own_end) = if sweep % 2 == 0 { (step, 1) } else { (spans.len() - 1 - step, 0) };
                arrange(&mut places, row, &links, own_end);
            }
        }
        for (block, place) in blocks.iter_mut().zip(&places) {
            block.middle = place.middle;
        }
        let edge = |&[above, below]: &[usize; 2]| {
            let [_, start] = spans[places[above].row];
            let [end, bottom] = spans[places[below].row];
            let from = places[above].middle;
            let to = places[below].middle;
            let half = start.midpoint(end);
            let through = if below < blocks.len() { end } else { bottom };
            format!("M{from} {start}C{from} {half} {to} {half} {to} {end}V{through}")
        };
        Self { edges: links.iter().map(edge).collect(), blocks }
    }
}

/// Sorts a row by the far ends of the links whose `own_end` lies in it, and centres its blocks.
fn arrange(places: &mut [Place], row: usize, links: &[[usize; 2]], own_end: usize) {
    let pull = |place: usize| {
        let others: Vec<f32> = links
            .iter()
            .filter(|link| link[own_end] == place)
            .map(|link| places[link[1 - own_end]].middle)
            .collect();
        if others.is_empty() {
            places[place].middle
        } else {
            others.iter().sum::<f32>() / others.len() as f32
        }
    };
    let mut members: Vec<usize> = (0..places.len()).filter(|&place| places[place].row == row).collect();
    members.sort_by(|&a, &b| pull(a).total_cmp(&pull(b)).then(places[a].middle.total_cmp(&places[b].middle)));

    let mut end = 0.0;
    let mut extent = None;
    for &member in &members {
        let place = &mut places[member];
        place.middle = end + place.width / 2.0;
        if place.width > 0.0 {
            extent = Some((extent.map_or(end, |(first, _)| first), end + place.width));
        }
        end += place.width + GAP;
    }
    let centre = extent.map_or(0.0, |(first, last)| f32::midpoint(first, last));
    for member in members {
        places[member].middle -= centre;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_stand_apart_and_a_long_edge_passes_beside_them() {
        let block = |row: usize, sources: &[usize]| Block {
            top: 40 * row,
            height: 20,
            width: 100,
            sources: sources.into(),
            ..Block::default()
        };
        let drawing = Drawing::of(vec![block(0, &[]), block(1, &[0]), block(1, &[0]), block(2, &[0, 1, 2])]);
        assert_eq!(
            drawing.blocks.iter().map(|block| block.middle).collect::<Vec<_>>(),
            [0.0, -55.0, 55.0, 0.0]
        );
        assert!(drawing.edges.contains(" 115 40V60"), "{}", drawing.edges);
    }
}
