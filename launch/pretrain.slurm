#!/bin/bash
# sbatch launch/pretrain.slurm --config configs/8b.yaml --data.train /shared/tokens --run.dir /shared/runs/8b
# With CREDAL_COMMAND=finetune in its environment, it fine-tunes.
#
# Ten minutes before the time limit, and on pre-emption, the ranks save and exit, and the job queues again.
# A run that its STOP file has stopped is not requeued.
# Slurm starts the ranks itself, since DeepSpeed's launcher would kill them 30 s into a long save.
#SBATCH --job-name=credal
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
shopt -s lastpipe

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export WORLD_SIZE=$SLURM_NTASKS LOCAL_SIZE=$SLURM_NTASKS_PER_NODE

# This shell gets SIGTERM when Slurm is ending the job, and Slurm then decides whether it runs again.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

# The loop runs in this shell, which survives SIGTERM. A `tee` would exit and break the pipe during the save.
unfinished=false
srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} bash -c \
    'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec credal "${CREDAL_COMMAND:-pretrain}" --json "$@"' credal "$@" |
    while IFS= read -r line || [[ $line ]]; do
        printf '%s\n' "$line"
        if [[ $line == *'"finished": false'* && $line != *'"stop_reason": "the STOP file"'* ]]; then unfinished=true; fi
    done

if $unfinished && ! $ended_by_slurm; then
    scontrol requeue "$SLURM_JOB_ID"
fi
