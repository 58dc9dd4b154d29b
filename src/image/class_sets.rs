//! Encodes overlapping classes in one label map, in which each value is a set of classes.

use std::collections::HashMap;

use crate::error::{Result, ensure};

/// The maximum number of codes. The value `u16::MAX` is reserved for nodata.
const MAX_SETS: usize = u16::MAX as usize;

/// Assigns a code to each set of classes. Code 0 is the empty set.
#[derive(Clone, Debug)]
pub struct ClassSets {
    /// The classes of each code, in ascending order.
    sets: Vec<Vec<u16>>,
    codes: HashMap<Vec<u16>, u16>,
}

impl ClassSets {
    /// The code of a single class, from 1 to `class_count`, is that class.
    pub fn new(class_count: usize) -> ClassSets {
        let singletons = (1..=class_count.min(MAX_SETS - 1)).map(|class| vec![class as u16]);
        let sets: Vec<_> = [vec![]].into_iter().chain(singletons).collect();
        ClassSets { codes: sets.iter().cloned().zip(0..).collect(), sets }
    }

    /// Returns the code of `classes`, which must be sorted, and assigns a new one if necessary.
    pub fn intern(&mut self, classes: &[u16]) -> Result<u16> {
        if let Some(&code) = self.codes.get(classes) {
            return Ok(code);
        }
        ensure!(
            self.sets.len() < MAX_SETS,
            LimitExceeded,
            "the number of combinations of overlapping channels exceeds the limit of {MAX_SETS}; \
             use fewer channels"
        );
        let code = self.sets.len() as u16;
        self.sets.push(classes.into());
        self.codes.insert(classes.into(), code);
        Ok(code)
    }

    /// The code of the set `code` with `class` added.
    pub fn add_class(&mut self, code: u16, class: u16) -> Result<u16> {
        if code == 0 && self.get_classes(class) == [class] {
            return Ok(class);
        }
        let mut classes = self.get_classes(code).to_vec();
        if let Err(index) = classes.binary_search(&class) {
            classes.insert(index, class);
        }
        self.intern(&classes)
    }

    /// Returns the classes of `code`. An unassigned code, such as the nodata value, has none.
    pub fn get_classes(&self, code: u16) -> &[u16] {
        self.sets.get(usize::from(code)).map_or(&[], Vec::as_slice)
    }

    /// The classes of each code, in the order of the codes.
    pub fn as_slice(&self) -> &[Vec<u16>] {
        &self.sets
    }

    /// Whether some set has more than one class.
    pub fn has_overlap(&self) -> bool {
        self.sets.iter().any(|classes| classes.len() > 1)
    }
}

/// The meaning of those values of a label map that are not ordinary labels.
#[derive(Clone, Debug, Default)]
pub struct ValueTable {
    /// The sets that the values encode, if the classes may overlap.
    pub class_sets: Option<ClassSets>,
    /// The number of channels, if the map was made from one channel per class.
    pub channel_count: Option<usize>,
    /// The value of voxels that have no class and are not scored.
    pub nodata: Option<u16>,
}
