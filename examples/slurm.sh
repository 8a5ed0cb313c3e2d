#!/usr/bin/env bash
# sbatch examples/slurm.sh FILE.yaml DIR
#
# One sweep on every GPU of every node. DIR must be on a file system that they share.
# Slurm requeues it after pre-emption, and it requeues itself before the time limit. Both send the
# sweep SIGTERM, at which it saves.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Pre-emption and scancel signal this shell too. It waits for the save, and leaves the rest to Slurm.
trap 'is_ended=1' TERM
# Some sites would kill the other tasks, in mid-save, as soon as one has ended.
# In Slurm 22.05, srun does not inherit --cpus-per-task.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ddpg-jax sweep "$1" --out "$2" --device gpu
code=$?

# Requeue if work remains. The limit on restarts ends a job that can never finish, as on a full disk.
if [[ ! ${is_ended:-} && $code =~ ^(75|137|143)$ ]] && ((${SLURM_RESTART_COUNT:-0} < 50)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
