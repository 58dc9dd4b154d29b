//! Encodes the set of channels that are above their threshold as one value per voxel.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use crate::{
    error::{Result, ensure},
    image::ClassSets,
    system::thread_pool::lock_ignoring_poison,
};

/// Up to this channel count, a code is a bit mask that fits in a `u8` along with the nodata value.
const MAX_BIT_MASK_CHANNELS: usize = 7;

/// A thread-safe table of codes for sets of channels. Channel `c` is class `c + 1`.
pub struct ChannelSets {
    is_bit_mask: bool,
    sets: Mutex<ClassSets>,
    has_overflowed: AtomicBool,
}

impl ChannelSets {
    pub fn new(channel_count: usize) -> Result<ChannelSets> {
        let is_bit_mask = channel_count <= MAX_BIT_MASK_CHANNELS;
        let mut sets = ClassSets::new(if is_bit_mask { 0 } else { channel_count });
        for bits in (1..=ChannelSets::get_max_code(channel_count)).take_while(|_| is_bit_mask) {
            let classes: Vec<u16> =
                (1..=channel_count as u16).filter(|class| bits >> (class - 1) & 1 == 1).collect();
            sets.intern(&classes)?;
        }
        Ok(ChannelSets {
            is_bit_mask,
            sets: Mutex::new(sets),
            has_overflowed: AtomicBool::new(false),
        })
    }

    pub fn get_max_code(channel_count: usize) -> u16 {
        if channel_count <= MAX_BIT_MASK_CHANNELS { (1 << channel_count) - 1 } else { u16::MAX - 1 }
    }

    /// Returns the code of `channels`, which must be in ascending order.
    #[inline(always)]
    pub(crate) fn encode(&self, mut channels: impl Iterator<Item = usize>) -> u16 {
        if self.is_bit_mask {
            return channels.fold(0, |bits, channel| bits | 1 << channel);
        }
        match (channels.next(), channels.next()) {
            (None, _) => 0,
            (Some(channel), None) => channel as u16 + 1,
            (Some(first), Some(second)) => {
                let classes: Vec<u16> = [first, second]
                    .into_iter()
                    .chain(channels)
                    .map(|channel| channel as u16 + 1)
                    .collect();
                let code = lock_ignoring_poison(&self.sets).intern(&classes);
                code.inspect_err(|_| self.has_overflowed.store(true, Ordering::Relaxed))
                    .unwrap_or(0)
            }
        }
    }

    /// Returns the classes of each assigned code, or an error if the codes ran out.
    pub fn to_class_sets(&self) -> Result<ClassSets> {
        ensure!(
            !self.has_overflowed.load(Ordering::Relaxed),
            LimitExceeded,
            "the number of combinations in which the model's channels overlap exceeds the limit of \
             65,535; check that they are sigmoid outputs, or use `decide=\"argmax\"`"
        );
        Ok(lock_ignoring_poison(&self.sets).clone())
    }
}
