#!/bin/bash
# Trains across time limits and preemptions. Submit it once: sbatch examples/train.sbatch
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Allow for one step and one save. B: sends the signal to this shell, and to no other process.
#SBATCH --signal=B:USR1@120

# A shell acts on a signal only between commands, so the trainer runs in the background. With several
# tasks, put srun in front: it passes SIGUSR1 on to each, and they become the ranks of one job.
requeue=false
trap 'requeue=true; kill -USR1 "$trainer"' USR1
trap 'kill -USR1 "$trainer"' TERM # a preempted job is requeued by SLURM, and a cancelled one must not be
ckpt-train-lm --dir runs/lm --steps 1000000 --every 1000 --keep-last 3 --major-every 100000 &
trainer=$!

# Each signal ends a wait, so wait until the trainer is really gone.
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer"; done
wait "$trainer"
status=$?

# The trainer exits with 75 when it has saved and stopped. A signal after its last step ends it with 138.
if ((status == 75 || status == 138)) && $requeue; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
