#!/bin/bash
# sbatch examples/slurm.sh RECIPE [flags]. It has not been run on a Slurm cluster.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue

ranks_per_node=4
export OMP_NUM_THREADS=$((SLURM_CPUS_ON_NODE / ranks_per_node))
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$ranks_per_node" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29400" \
    -m areno run "$@" --save-path "runs/$SLURM_JOB_ID" --resume
