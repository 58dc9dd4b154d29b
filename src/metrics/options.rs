//! The user's scoring options.

use std::{collections::BTreeMap, str::FromStr};

use super::{Convention, Metric, convention::FLARE_ORGANS};
use crate::{
    error::{Error, Result, ensure, error},
    image::{Class, Classes},
};

/// The options for scoring predictions against ground truth.
#[derive(Clone, Debug, Default, documented::DocumentedFieldsOpt)]
#[non_exhaustive]
pub struct Scoring {
    /// Metrics to compute: dice, iou, precision, recall, volume, hd, hd95, assd, nsd, or all
    /// (default: dice,iou or the convention's metrics, plus nsd if `nsd_tolerance=` is set)
    pub metrics: Option<Vec<Metric>>,
    /// Library whose formulas, handling of empty classes and averaging to reproduce
    pub convention: Convention,
    /// NSD tolerance in millimeters: one for all classes, one per class in order, or by class name
    /// or label, as in 2,liver=5 (default: 1, or FLARE22's tolerances with the flare convention)
    pub nsd_tolerance: Option<Tolerance>,
    /// Exclude the voxels with these ground-truth labels, which may be negative
    pub ignore: Vec<u16>,
    /// Remap ground-truth labels before scoring, as in 255=1
    pub map: Vec<(u16, u16)>,
    /// Remap predicted labels before scoring, as in 255=1
    pub map_predicted: Vec<(u16, u16)>,
    /// Score these unions of labels instead of the classes, as in whole=1+2+3,core=2+3
    pub regions: Vec<Class>,
}

/// The NSD tolerance: the maximum distance from the other surface at which a surface point counts
/// as correct. It is in millimeters, or in pixels for a 2D image.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tolerance {
    /// Either one tolerance for every class that is not in `named`, or one per foreground class.
    pub unnamed: Vec<f64>,
    /// Tolerances by class name or label.
    pub named: Vec<(String, f64)>,
}

impl From<f64> for Tolerance {
    fn from(distance: f64) -> Tolerance {
        Tolerance { unnamed: vec![distance], named: vec![] }
    }
}

impl FromStr for Tolerance {
    type Err = Error;

    fn from_str(text: &str) -> Result<Tolerance> {
        let mut tolerance = Tolerance::default();
        for item in text.split(',') {
            let (class, number) =
                item.rsplit_once('=').map_or((None, item), |(class, number)| (Some(class), number));
            let distance = (number.trim().trim_end_matches("mm").trim().parse()).map_err(|_| {
                error!(
                    Invalid,
                    "'{number}' is not a valid distance; expected a number, such as 2 or 1.5"
                )
            })?;
            match class {
                Some(class) => tolerance.named.push((class.trim().into(), distance)),
                None => tolerance.unnamed.push(distance),
            }
        }
        Ok(tolerance)
    }
}

/// The NSD tolerances by class ID, and the default for all other classes.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct ClassTolerances {
    #[serde(rename = "own")]
    pub by_class: BTreeMap<u16, f64>,
    #[serde(rename = "others")]
    pub default: Option<f64>,
}

impl ClassTolerances {
    pub(super) fn new(
        requested: Option<&Tolerance>,
        convention: Convention,
        classes: &Classes,
    ) -> Result<ClassTolerances> {
        let Tolerance { unnamed, named } = requested.cloned().unwrap_or_default();
        for distance in unnamed.iter().chain(named.iter().map(|(_, distance)| distance)) {
            ensure!(
                distance.is_finite() && *distance >= 0.0,
                Invalid,
                "an NSD tolerance must be a finite distance of 0 or more, got {distance}"
            );
        }
        let declared = classes.declared_classes();
        let mut tolerances = ClassTolerances::default();
        let has_no_declared_classes = declared.len() == 1;
        match unnamed[..] {
            [] if convention == Convention::Flare && classes.regions.is_empty() => {
                tolerances.by_class =
                    (1..).zip(FLARE_ORGANS.map(|organ| organ.tolerance_mm)).collect()
            }
            [] => {
                tolerances.default =
                    (requested.is_none() && convention != Convention::Flare).then_some(1.0)
            }
            [distance] => tolerances.default = Some(distance),
            _ if has_no_declared_classes => {
                return Err(error!(
                    Invalid,
                    "a list of tolerances requires declared classes; pass `classes=`, or give each \
                     tolerance a label, as in `nsd_tolerance=\"1=2.5,2=3\"`"
                ));
            }
            _ => {
                ensure!(
                    unnamed.len() == declared.len() - 1,
                    Invalid,
                    "`nsd_tolerance=` has {} tolerances, but there are {} foreground classes; pass \
                     one tolerance, or one per class",
                    unnamed.len(),
                    declared.len() - 1
                );
                tolerances.by_class = declared.keys().skip(1).copied().zip(unnamed).collect();
            }
        }
        for (name, distance) in named {
            let matches_name = |class: &Class| {
                class.name.eq_ignore_ascii_case(&name) || class.format_labels() == name
            };
            let class_id =
                declared.iter().find(|(_, class)| matches_name(class)).map(|(id, _)| *id);
            let class_id = class_id
                .or_else(|| name.parse().ok().filter(|_| has_no_declared_classes))
                .ok_or_else(|| {
                    error!(
                        Invalid,
                        "`nsd_tolerance=` has a tolerance for '{name}', which is not a class; \
                         expected a class name or label"
                    )
                })?;
            tolerances.by_class.insert(class_id, distance);
        }
        declared
            .keys()
            .skip(1)
            .try_for_each(|&class_id| tolerances.get_tolerance(class_id).map(drop))?;
        Ok(tolerances)
    }

    pub fn get_tolerance(&self, class: u16) -> Result<f64> {
        self.by_class.get(&class).copied().or(self.default).ok_or_else(|| {
            error!(
                Invalid,
                "class {class} has no NSD tolerance; add one for it to `nsd_tolerance=`, or pass \
                 one for all classes"
            )
        })
    }
}
