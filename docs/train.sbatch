#!/bin/bash
# Trains on 2 nodes with 4 ranks each: sbatch docs/train.sbatch DATA_FOLDER OUTPUT_FOLDER
# Both folders must be visible on every node. For GPUs, add: #SBATCH --gpus-per-node=4
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
# Two minutes before the time limit the ranks get SIGUSR1, save a checkpoint and stop.
#SBATCH --signal=USR1@120
set -euo pipefail

# Only processes that know this secret can join the job. srun passes it to every rank.
LOCKSTEP_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export LOCKSTEP_TOKEN

# Ranks, addresses and the port come from Slurm. Submitting this again continues the run.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit --label \
  lockstep train mlp --data "$1" --out "$2" --epochs 5 --checkpoint-every 500 --resume
