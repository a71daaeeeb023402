//! What a shard knows of its entries that no decision reads. Only the holder of its lock has it.

/// Some values for each entry. It takes no memory while there are none.
pub(super) struct Lists<T> {
    /// For each entry, where its values start, above four bits for their number.
    spans: Box<[u32]>,
    /// Those that no span covers any more stay until [`Lists::retain`].
    values: Vec<T>,
}

impl<T> Default for Lists<T> {
    fn default() -> Self {
        let (spans, values) = Default::default();
        Self { spans, values }
    }
}

impl<T: Clone> Lists<T> {
    #[inline]
    fn span(&self, index: usize) -> std::ops::Range<usize> {
        let span = self.spans.get(index).map_or(0, |&span| span as usize);
        span >> 4..(span >> 4) + (span & 15)
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> &[T] {
        if self.is_empty() {
            return &[];
        }
        &self.values[self.span(index)]
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Gives the entry `to`, of `entries` in all, at most 15 `values`. The entry `from` gives up
    /// its own, and the room that they took.
    #[inline]
    pub(super) fn replace(&mut self, [from, to]: [usize; 2], entries: usize, values: &[T]) {
        if self.is_empty() && values.is_empty() {
            return;
        }
        let room = self.span(from);
        if let Some(span) = self.spans.get_mut(from) {
            *span = 0;
        }
        if values.is_empty() {
            return;
        } else if self.spans.is_empty() {
            self.spans = vec![0; entries].into();
        }
        let mut start = room.start;
        if values.len() <= room.len() {
            self.values[start..][..values.len()].clone_from_slice(values);
        } else {
            start = if room.end == self.values.len() {
                start
            } else {
                self.values.len()
            };
            self.values.truncate(start);
            self.values.extend_from_slice(values);
        }
        self.spans[to] = (start << 4 | values.len()) as u32;
    }

    /// Drops the values that `stays` refuses, and gives back the room that is not in use.
    pub(super) fn retain(&mut self, stays: impl Fn(&T) -> bool) {
        let in_use: usize = self.spans.iter().map(|span| *span as usize & 15).sum();
        if in_use < self.values.len() || !self.values.iter().all(&stays) {
            let old = std::mem::take(self);
            for index in 0..old.spans.len() {
                let values = old.get(index).iter().filter(|value| stays(value)).cloned();
                let values: smallvec::SmallVec<[T; 8]> = values.collect();
                self.replace([index; 2], old.spans.len(), &values);
            }
        }
        self.values.shrink_to_fit();
    }

    /// Its size, with the `owned` bytes of each value.
    pub(super) fn bytes(&self, owned: impl Fn(&T) -> usize) -> usize {
        let owned: usize = self.values.iter().map(owned).sum();
        size_of_val(&*self.spans) + self.values.capacity() * size_of::<T>() + owned
    }
}

/// One bit for each entry. It takes no memory while none is set.
#[derive(Default)]
pub(super) struct Marks(Box<[u64]>);

impl Marks {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> bool {
        self.0
            .get(index / 64)
            .is_some_and(|bits| bits >> (index % 64) & 1 == 1)
    }

    #[inline]
    pub(super) fn set(&mut self, index: usize, entries: usize) {
        if self.0.is_empty() {
            self.0 = vec![0; entries.div_ceil(64)].into();
        }
        self.0[index / 64] |= 1 << (index % 64);
    }
}
