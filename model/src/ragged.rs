/// Rows of differing lengths, stored end to end in one allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ragged<T> {
    items: Vec<T>,
    ends: Vec<u32>,
}

impl<T> Default for Ragged<T> {
    fn default() -> Self {
        Self { items: Vec::new(), ends: Vec::new() }
    }
}

impl<T: Copy> Ragged<T> {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn row(&self, position: usize) -> &[T] {
        let start = position.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.items[start as usize..self.ends[position] as usize]
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[T]> {
        (0..self.len()).map(|position| self.row(position))
    }

    /// The items of all rows.
    pub fn items(&self) -> &[T] {
        &self.items
    }

    #[inline]
    pub fn push_row(&mut self, row: &[T]) {
        self.items.extend_from_slice(row);
        self.end_row();
    }

    /// Adds to the row that the next [`Self::end_row`] closes.
    #[inline]
    #[doc(hidden)]
    pub fn push_item(&mut self, item: T) {
        self.items.push(item);
    }

    #[inline]
    #[doc(hidden)]
    pub fn end_row(&mut self) {
        self.ends.push(u32::try_from(self.items.len()).expect("size limits keep a batch below 2^32 items"));
    }

    pub fn clear(&mut self) {
        self.items.clear();
        self.ends.clear();
    }

    /// Makes room for so many more.
    pub fn reserve(&mut self, rows: usize, items: usize) {
        self.items.reserve(items);
        self.ends.reserve(rows);
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.items[..]) + size_of_val(&self.ends[..])
    }
}
