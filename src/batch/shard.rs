//! Identifies one of several processes that divide a list of cases.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result, ensure, error};

/// One of `count` runs that divide a list of cases, for example on a cluster.
///
/// The cases are sorted by name, and the shard takes every `count`-th case, starting at `index`.
/// Shards can share an output directory. The first shard to start fixes the assignment for that
/// directory, so a case that is added later moves no other case.
///
/// A shard is parsed from `I/N`, or from `slurm`, which reads both numbers from the environment of
/// a Slurm job array.
///
/// ```
/// use slabwise::commands::Shard;
///
/// assert_eq!("1/4".parse::<Shard>()?, Shard { index: 1, count: 4 });
/// assert!("4/4".parse::<Shard>().is_err());
/// # Ok::<(), slabwise::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    /// The zero-based index of this shard. It must be less than `count`.
    pub index: usize,
    /// The number of shards. It must be at least 1.
    pub count: usize,
}

impl Shard {
    /// The only shard of a run that is not split.
    pub const ALL: Shard = Shard { index: 0, count: 1 };

    /// Fails unless `index` is less than `count`, which also excludes a `count` of 0.
    pub(crate) fn validate(self) -> Result<()> {
        ensure!(
            self.index < self.count,
            Invalid,
            "the shard {self} is invalid; expected a count of at least 1 and an index from 0 to count - 1"
        );
        Ok(())
    }

    /// `read_variable("ID")` returns the value of `SLURM_ARRAY_TASK_ID`, and so on.
    fn from_slurm(read_variable: impl Fn(&str) -> Option<usize>) -> Result<Shard> {
        let [Some(id), Some(first), Some(last), Some(count)] =
            ["ID", "MIN", "MAX", "COUNT"].map(&read_variable)
        else {
            return Err(error!(
                Invalid,
                "this process is not a task of a Slurm job array; start it with sbatch --array, or \
                 pass the shard as I/N"
            ));
        };
        let step = read_variable("STEP").unwrap_or(1).max(1);
        ensure!(
            (first..=last).contains(&id) && (last - first) / step + 1 == count,
            Invalid,
            "the Slurm job array has gaps ({count} tasks from {first} to {last}); use a range, as \
             in sbatch --array=0-7, or pass `shard=\"$SLURM_ARRAY_TASK_ID/N\"`"
        );
        Ok(Shard { index: (id - first) / step, count })
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Shard> {
        if text.eq_ignore_ascii_case("slurm") {
            return Shard::from_slurm(|name| {
                std::env::var(format!("SLURM_ARRAY_TASK_{name}")).ok()?.parse().ok()
            });
        }
        let numbers = text
            .split_once('/')
            .and_then(|(index, count)| index.trim().parse().ok().zip(count.trim().parse().ok()));
        let shard = numbers
            .filter(|(index, count)| index < count)
            .map(|(index, count)| Shard { index, count });
        shard.ok_or_else(|| {
            error!(
                Invalid,
                "the shard {text:?} is invalid; expected I/N with I from 0 to N - 1, as in 0/4, or slurm"
            )
        })
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[test]
fn slurm_arrays_with_any_start_and_step_map_to_zero_based_shards() {
    let format_shard = |numbers: [usize; 5]| {
        let names = ["ID", "MIN", "MAX", "COUNT", "STEP"];
        Shard::from_slurm(|name| {
            Some(numbers[names.iter().position(|candidate| *candidate == name)?])
        })
        .ok()
        .map(|shard| shard.to_string())
    };
    assert_eq!(format_shard([0, 0, 7, 8, 1]).unwrap(), "0/8");
    assert_eq!(format_shard([3, 1, 3, 3, 1]).unwrap(), "2/3");
    assert_eq!(format_shard([8, 0, 12, 4, 4]).unwrap(), "2/4");
    assert_eq!(format_shard([5, 1, 5, 3, 1]), None);
    for text in ["", "1", "3/3", "-1/2", "0/0", "a/b"] {
        assert!(text.parse::<Shard>().is_err(), "{text}");
    }
}

#[test]
fn validation_rejects_a_zero_count_and_an_out_of_range_index() {
    for (index, count) in [(0, 0), (1, 0), (4, 4), (5, 4)] {
        let error = Shard { index, count }.validate().unwrap_err();
        assert!(matches!(error, Error::Invalid(_)), "{error:?}");
        assert!(error.to_string().contains(&format!("{index}/{count}")), "{error}");
    }
    for shard in [Shard::ALL, Shard { index: 3, count: 4 }] {
        shard.validate().unwrap();
    }
}
