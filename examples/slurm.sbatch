#!/bin/bash
# A job that is saved when it is pre-empted or runs out of time, and goes on when Slurm starts it again:
#
#     sbatch --nodes 1 --gpus-per-node 2 examples/slurm.sbatch examples/gpt.py
#
# To try it without GPUs, leave out --gpus-per-node and set MULLIGAN_FLAGS="--sim-gpus 2". Checkpoints need root.
#
# The warning is SIGUSR1, because Slurm sends its SIGTERM to every process, and that ends torchrun at once.
# A pre-empted job is warned in time only if its partition has a GraceTime and slurm.conf has
# PreemptParameters=send_user_signal (in Slurm 22.05, SlurmctldParameters=preempt_send_user_signal).
# Otherwise it goes back to its last periodic checkpoint.
#
# It asks for whole nodes. By default the one task of a node would get one core for all its trainers and proxies,
# and too little memory for snapshots. To share a node, replace --exclusive and --mem here, and give both
# sbatch and srun --cpus-per-task: at least 4 cores for each GPU, and memory of three times what the GPUs have.
#
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

# Every node must see this folder.
job_dir=$PWD/job-$SLURM_JOB_ID
first_host=$(scontrol show hostnames | head -n 1)

srun mulligan run --job-dir "$job_dir" --checkpoint-on USR1 --checkpoint-notice 120s \
    --checkpoint-every auto $MULLIGAN_FLAGS -- \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_host" --rdzv-id "$SLURM_JOB_ID" "$@"
