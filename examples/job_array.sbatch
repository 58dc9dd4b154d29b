#!/bin/bash
# Distributes any predict or validate command over a Slurm job array:
#   sbatch examples/job_array.sbatch validate scans --labels ground_truth -m unet.onnx -o scores
# A task that is pre-empted resumes when it is requeued, and so does the whole array if it is
# submitted again. `slabwise status scores` shows the progress. Add --gres=gpu:1 for a GPU each.
#SBATCH --job-name=slabwise
#SBATCH --array=0-7
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --requeue
#SBATCH --open-mode=append

# The two limits are for clusters that do not enforce theirs with control groups.
# Slurm sets one memory variable for --mem and another for --mem-per-cpu. 0 means no limit.
cpu_count=${SLURM_CPUS_PER_TASK:-1}
memory_mib=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cpu_count))}
limits=(--threads "$cpu_count")
if ((memory_mib > 0)); then
    limits+=(--max-memory "${memory_mib}M")
fi
exec slabwise "$@" --shard slurm "${limits[@]}"
