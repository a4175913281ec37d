//! Builds and searches the trees of pages.
//!
//! A process's tree leads from an address to a mapping, and goes on into the tree of that mapping's file,
//! which every process shares.

use profcol_abi::{
    EXTENTS, End, Extent, ExtentKind, LEAF_RULES, Leaf, MAX_LEVELS, PageId, Pages, Rule, RuleKind,
};

/// Above every address, yet positive when the BPF search subtracts.
pub(crate) const ADDRESS_LIMIT: u64 = i64::MAX as u64;

/// What a range of addresses leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Not known to BPF yet: user space finishes the walk.
    Pending,
    Branch(PageId),
    Leaf(PageId),
    FramePointers,
    Unreadable,
    NoMemory,
    /// The runtime whose layout has this position steps its frames.
    Runtime {
        layout: u8,
        is_generated: bool,
    },
}

impl Target {
    /// `bias` is subtracted from an address on the way down.
    pub fn over(self, start: u64, end: u64, bias: u64) -> Extent {
        let (kind, target) = match self {
            Self::Pending => (ExtentKind::Pending, 0),
            Self::Branch(page) => (ExtentKind::Branch, page.0),
            Self::Leaf(page) => (ExtentKind::Leaf, page.0),
            Self::FramePointers => (ExtentKind::FramePointers, 0),
            Self::Unreadable => (ExtentKind::Unreadable, 0),
            Self::NoMemory => (ExtentKind::NoMemory, 0),
            Self::Runtime { layout, is_generated } => {
                (ExtentKind::Runtime, u32::from(is_generated) << 8 | u32::from(layout))
            }
        };
        Extent { start, end, bias, target, kind: kind as u32 }
    }

    pub fn of(extent: &Extent) -> Self {
        let page = PageId(extent.target);
        let all = [
            Self::Branch(page),
            Self::Leaf(page),
            Self::FramePointers,
            Self::Unreadable,
            Self::NoMemory,
            Self::Runtime { layout: extent.target as u8, is_generated: extent.target >> 8 != 0 },
        ];
        all.into_iter().find(|target| target.over(0, 0, 0).kind == extent.kind).unwrap_or(Self::Pending)
    }
}

/// Stores sorted extents as a tree, and gives its root. Every page taken is noted in `taken`, on failure too.
pub fn store(mut extents: Vec<Extent>, pages: &mut dyn Pages, taken: &mut Vec<PageId>) -> Option<PageId> {
    let mut store_node = |children: &[Extent]| {
        let mut node = [Target::Pending.over(ADDRESS_LIMIT, 0, 0); EXTENTS];
        node[..children.len()].copy_from_slice(children);
        pages.add(&bytemuck::cast(node)).inspect(|id| taken.push(*id))
    };
    while extents.len() > EXTENTS {
        let parent = |children: &[Extent]| {
            let (start, end) = (children.first()?.start, children.last()?.end);
            Some(Target::Branch(store_node(children)?).over(start, end, 0))
        };
        extents = extents.chunks(EXTENTS).map(parent).collect::<Option<_>>()?;
    }
    store_node(&extents)
}

/// Makes an extent that leads to no page lead to `target`. The kernel may copy a page byte by byte, so the kind,
/// which gives the other half of the word its meaning, is written second.
pub(crate) fn link(pages: &mut dyn Pages, id: PageId, position: usize, target: Target) {
    let (mut node, linked): ([Extent; EXTENTS], _) = (bytemuck::cast(*pages.get(id)), target.over(0, 0, 0));
    // The page could not be read.
    if node[position].end == 0 {
        return;
    }
    node[position].target = linked.target;
    pages.replace(id, bytemuck::cast_ref(&node));
    node[position].kind = linked.kind;
    pages.replace(id, bytemuck::cast_ref(&node));
}

/// The number of pages that [`store`] takes.
pub(crate) fn pages_for(extents: usize) -> usize {
    if extents <= EXTENTS { 1 } else { extents.div_ceil(EXTENTS) + pages_for(extents.div_ceil(EXTENTS)) }
}

pub fn find_rule(pages: &mut dyn Pages, mut target: Target, mut address: u64) -> Result<Rule, End> {
    for _ in 0..=MAX_LEVELS {
        match target {
            Target::Pending => return Err(End::NotLoaded),
            Target::FramePointers => return Ok(RuleKind::FramePointer.into()),
            Target::Unreadable => return Err(End::FileUnreadable),
            Target::NoMemory => return Err(End::NoTableMemory),
            Target::Runtime { layout, is_generated } => {
                let mut rule = Rule::from(RuleKind::Runtime);
                rule.detail[..2].copy_from_slice(&[layout, is_generated.into()]);
                return Ok(rule);
            }
            Target::Leaf(id) => {
                let leaf: &Leaf = bytemuck::cast_ref(pages.get(id));
                let key = u16::try_from(address).unwrap_or(u16::MAX);
                let row = leaf.keys.partition_point(|start| *start <= key).saturating_sub(1);
                return Ok(leaf.rules[usize::from(leaf.rule_of_row[row]) % LEAF_RULES]);
            }
            Target::Branch(id) => {
                let extents: &[Extent; EXTENTS] = bytemuck::cast_ref(pages.get(id));
                let extent = &extents[extents.partition_point(|it| it.start <= address).saturating_sub(1)];
                if !(extent.start..extent.end).contains(&address) {
                    return Err(End::UnknownCode);
                }
                (target, address) = (Target::of(extent), address.wrapping_sub(extent.bias));
            }
        }
    }
    Err(End::NoRule)
}
