//! The call tree that a flame graph draws.

use std::collections::BinaryHeap;

use crate::Tally;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Node<'a> {
    /// An earlier node. Node 0 is the root, and stands for no function.
    pub parent: usize,
    pub function: usize,
    /// The heaviest line of the function, on this path.
    pub file: &'a str,
    pub line: i64,
    pub own: [i64; 2],
    pub total: [i64; 2],
}

pub struct Tree<'a> {
    pub nodes: Vec<Node<'a>>,
    /// Whether the lightest nodes were left out. They still count in their parents.
    pub is_pruned: bool,
}

/// A stack, and the function and site that it has at the depth that is being looked at.
struct Path<'a> {
    sites: &'a [u32],
    values: [i64; 2],
    here: Option<(u32, u32)>,
}

fn sum(paths: &[Path<'_>]) -> [i64; 2] {
    paths.iter().fold([0; 2], |sum, path| [0, 1].map(|side| sum[side].saturating_add(path.values[side])))
}

fn weight([subject, base]: [i64; 2]) -> u64 {
    subject.unsigned_abs().saturating_add(base.unsigned_abs())
}

impl<'a> Tree<'a> {
    /// Grows the heaviest nodes first, so that its size does not depend on the number of stacks.
    pub fn new(tally: &'a Tally, is_inverted: bool, max_nodes: usize) -> Self {
        let mut paths: Vec<_> =
            tally.stacks.iter().map(|(sites, sum)| Path { sites, values: sum.values, here: None }).collect();
        // The weight, the paths, their depth and the parent.
        let mut waiting = BinaryHeap::from([(0, 0, paths.len(), 0, 0)]);
        let mut nodes = Vec::new();
        while nodes.len() < max_nodes
            && let Some((_, mut start, end, depth, parent)) = waiting.pop()
        {
            let paths = &mut paths[start..end];
            let mut node = Node { parent, total: sum(paths), ..Node::default() };
            let heaviest = paths.chunk_by(|a, b| a.here == b.here).max_by_key(|same| weight(sum(same)));
            if let Some((function, site)) = heaviest.and_then(|same| same[0].here) {
                let site = tally.sites[site as usize];
                (node.function, node.file, node.line) =
                    (function as usize, tally.string(site.file), site.line);
            }
            for path in paths.iter_mut() {
                let site =
                    if is_inverted { path.sites.get(depth) } else { path.sites.iter().rev().nth(depth) };
                path.here = site.map(|site| (tally.sites[*site as usize].function, *site));
            }
            paths.sort_unstable_by_key(|path| path.here);
            for same in paths.chunk_by(|a, b| a.here.map(|it| it.0) == b.here.map(|it| it.0)) {
                match same[0].here {
                    None => node.own = sum(same),
                    Some(_) => {
                        waiting.push((weight(sum(same)), start, start + same.len(), depth + 1, nodes.len()))
                    }
                }
                start += same.len();
            }
            nodes.push(node);
        }
        Self { nodes, is_pruned: !waiting.is_empty() }
    }
}
