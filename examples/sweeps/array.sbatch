#!/bin/bash
# A Slurm array that ends with its allowance. Each task is a trial, and a requeued one resumes.
#
#   greentrain allowance create lab --budget "1 Wh"
#   sbatch examples/sweeps/array.sbatch python examples/sweeps/train_once.py --allowance lab
#SBATCH --array=0-7%2
#SBATCH --requeue
#SBATCH --open-mode=append

rates=(0.0003 0.0005 0.001 0.002 0.003 0.005 0.01 0.02)
lr=${rates[$SLURM_ARRAY_TASK_ID]}
export GREENTRAIN_TAGS=lr=$lr  # greentrain adds the array and the task

srun "$@" --lr "$lr" --checkpoint "runs/job$SLURM_ARRAY_JOB_ID/lr-$lr.pt"
code=$?

# The allowance is spent, or a flag is wrong. Either way, the tasks that wait need no nodes.
if [ $code = 2 ]; then
    scancel --state=PENDING "$SLURM_ARRAY_JOB_ID"
fi
exit $code
