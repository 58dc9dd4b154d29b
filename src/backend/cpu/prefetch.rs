//! Prefetches the memory that a task needs next, while it runs compute-bound matrix products.

use super::simd::{CACHE_LINE_LEN, prefetch_l2};

/// The number of vector multiplications that take about as long as fetching one cache line.
const MULTIPLIES_PER_CACHE_LINE: usize = 24;

/// A contiguous memory range that has not been prefetched completely.
struct PendingSpan {
    address: *const f32,
    line_count: usize,
}

/// A queue of memory ranges, which are prefetched into L2 at a limited rate.
#[derive(Default)]
pub struct Prefetcher {
    spans: Vec<PendingSpan>,
    next_span: usize,
}

impl Prefetcher {
    /// Queues `len` values at `address`, which does not have to be valid.
    #[inline(always)]
    pub fn queue_span(&mut self, address: *const f32, len: usize) {
        self.spans.push(PendingSpan { address, line_count: len.div_ceil(CACHE_LINE_LEN) });
    }

    /// Prefetches as many cache lines as can arrive during `multiplications` vector multiplications.
    #[inline(always)]
    pub fn advance(&mut self, multiplications: usize) {
        let mut line_budget = multiplications / MULTIPLIES_PER_CACHE_LINE;
        while line_budget > 0
            && let Some(PendingSpan { address, line_count }) = self.spans.get_mut(self.next_span)
        {
            let count = line_budget.min(*line_count);
            (0..count).for_each(|line| prefetch_l2(address.wrapping_add(line * CACHE_LINE_LEN)));
            *address = address.wrapping_add(count * CACHE_LINE_LEN);
            *line_count -= count;
            line_budget -= count;
            self.next_span += usize::from(*line_count == 0);
        }
    }
}
