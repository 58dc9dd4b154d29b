//! Assigns cases to shards, so that adding or removing an input moves no other case.

use std::collections::{HashMap, HashSet};

use crate::{
    batch::{
        Case, Shard,
        record::{entry::RunHeader, run_record::RunRecord},
    },
    error::{Result, ensure},
    system::fingerprint::hash_bytes,
};

/// A case list that an earlier shard partitioned.
#[derive(Clone, Copy)]
struct BaseList<'a> {
    hash: &'a str,
    case_keys: &'a [String],
}

/// The assignment of cases to shards, as one shard sees it.
pub struct ShardPartition {
    pub shard: Shard,
    /// The keys of the cases of all shards, sorted by case name.
    pub(crate) case_keys: Vec<String>,
    /// The hash of `case_keys`.
    pub(crate) list_hash: String,
    /// The hash of the base list, which is the case list of the first shard in the record. `None`
    /// if the partition does not depend on the record.
    pub(crate) base_list_hash: Option<String>,
    /// The index of each case key in the base list, or in `case_keys` if there is none.
    case_indices: HashMap<String, usize>,
    /// The start times of the runs that were in the record when the base list was chosen.
    known_start_times: HashSet<u64>,
}

impl ShardPartition {
    /// Without a `record`, the cases are assigned round-robin, as in nnU-Net.
    pub fn new(cases: &[Case], shard: Shard, record: Option<&RunRecord>) -> ShardPartition {
        let mut keys: Vec<_> = cases.iter().map(|case| (case.name(), case.key())).collect();
        keys.sort();
        let keys: Vec<String> = keys.into_iter().map(|(_, key)| key).collect();
        let to_indices = |keys: &[String]| keys.iter().cloned().zip(0..).collect();
        let list_hash = hash_bytes(serde_json::json!(keys).to_string());
        let mut partition = ShardPartition {
            shard,
            case_indices: to_indices(&keys),
            case_keys: keys,
            list_hash,
            base_list_hash: None,
            known_start_times: HashSet::new(),
        };
        if let Some(record) = record.filter(|_| shard != Shard::ALL) {
            let base = record.runs.iter().find_map(|run| partition.get_related_list(record, run));
            partition.base_list_hash =
                Some(base.map_or(&*partition.list_hash, |base| base.hash).into());
            if let Some(base) = base {
                partition.case_indices = to_indices(base.case_keys);
            }
            partition.known_start_times =
                record.runs.iter().map(|run| run.start_time.to_bits()).collect();
        }
        partition
    }

    /// Returns the base list of `run`, if that run has the same shard count as this one and the
    /// list contains one of this run's cases.
    fn get_related_list<'a>(
        &self,
        record: &'a RunRecord,
        run: &'a RunHeader,
    ) -> Option<BaseList<'a>> {
        let has_same_count =
            run.shard.parse::<Shard>().is_ok_and(|shard| shard.count == self.shard.count);
        let hash = run.base_list_hash.as_deref().filter(|_| has_same_count)?;
        let case_keys = record.get_case_keys(hash)?;
        case_keys
            .iter()
            .any(|key| self.case_indices.contains_key(key))
            .then_some(BaseList { hash, case_keys })
    }

    /// Whether `case` belongs to this shard. A case that is not in the base list is assigned by the
    /// hash of its key.
    pub fn contains(&self, case: &Case) -> bool {
        let key = case.key();
        let hash_key =
            || usize::from_str_radix(&hash_bytes(&key)[..7], 16).expect("a hash is hexadecimal");
        self.case_indices.get(&key).copied().unwrap_or_else(hash_key) % self.shard.count
            == self.shard.index
    }

    /// Whether `case` was added after the first shard started.
    pub fn is_added(&self, case: &Case) -> bool {
        !self.case_indices.contains_key(&case.key())
    }

    /// Fails if a shard that started at the same time has partitioned a different case list.
    pub fn check_consistent(&self, record: &RunRecord) -> Result<()> {
        let Some(base_list_hash) = &self.base_list_hash else { return Ok(()) };
        let new_runs = record
            .runs
            .iter()
            .filter(|run| !self.known_start_times.contains(&run.start_time.to_bits()));
        ensure!(
            new_runs
                .filter_map(|run| self.get_related_list(record, run))
                .all(|list| list.hash == base_list_hash),
            Invalid,
            "the inputs changed while the shards were starting, so some cases may have no shard; \
             run the shards again, or run the command once without `shard=`"
        );
        Ok(())
    }
}
