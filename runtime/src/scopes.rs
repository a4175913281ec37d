//! Which functions are running at each place in a piece of optimised code.

/// In place of a scope's number.
pub(crate) const NO_SCOPE: u32 = u32::MAX;

/// One function at one position, inlined into its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    /// It is an earlier scope, so that no chain is a cycle.
    pub caller: u32,
    /// A position in the code's list of functions.
    pub function: u32,
    pub position: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Scopes {
    /// Sorted offsets in the code, each with the innermost scope from there on.
    pub places: Vec<(u32, u32)>,
    pub scopes: Vec<Scope>,
}

impl Scopes {
    pub fn add_scope(&mut self, scope: Scope) -> u32 {
        self.scopes.push(scope);
        self.scopes.len() as u32 - 1
    }

    pub fn add_place(&mut self, offset: u32, scope: u32) {
        if self.places.last().is_none_or(|(_, last)| *last != scope) {
            self.places.push((offset, scope));
        }
    }

    pub fn shrink(&mut self) {
        self.places.shrink_to_fit();
        self.scopes.shrink_to_fit();
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.places[..]) + size_of_val(&self.scopes[..])
    }

    /// Innermost first.
    pub fn at(&self, offset: u32) -> impl Iterator<Item = &Scope> {
        let place = self.places[..self.places.partition_point(|(start, _)| *start <= offset)].last();
        let innermost = place.and_then(|(_, scope)| self.scopes.get(*scope as usize));
        std::iter::successors(innermost, |scope| self.scopes.get(scope.caller as usize))
    }
}

/// Packs positions with their lines for the code cache.
pub(crate) fn pack_lines(mut lines: Vec<[u32; 2]>) -> Box<[u8]> {
    lines.sort_by_key(|[position, _]| *position);
    lines.dedup_by_key(|[_, line]| *line);
    bytemuck::cast_slice(&lines).into()
}

/// The line of the last position that is not above `position`.
pub(crate) fn find_line(packed: &[u8], position: u32) -> Option<u32> {
    let (lines, _) = packed.as_chunks::<8>();
    let unpack = |entry: &[u8; 8]| bytemuck::cast::<_, [u32; 2]>(*entry);
    lines[..lines.partition_point(|entry| unpack(entry)[0] <= position)].last().map(|entry| unpack(entry)[1])
}
