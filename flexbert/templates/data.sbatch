#!/usr/bin/env bash
# A CPU job for work on data:
#
#   sbatch slurm/data.sbatch index CONFIG.yaml
#   sbatch --array=0-15 slurm/data.sbatch prepare data/c4.yaml
#
# The tasks of an array share the inputs among them. After a kill, the same command goes on where it was.

#SBATCH --job-name=flexbert-data
#SBATCH --time=10:00:00
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
##SBATCH --partition=YOUR_CPU_PARTITION

set -euo pipefail

# ---- Environment: load modules, and put `flexbert` on the PATH.
for pause in 1 2 4 8 15 30 60 0; do job=$(scontrol show job "$SLURM_JOB_ID") && break || sleep $pause; done # it may be busy
checkout=$(dirname "$(echo "$job" | sed -n 's/.*Command=\([^ ]*\).*/\1/p' | sed -n 1p)")/..
[[ -x $checkout/.venv/bin/flexbert ]] && PATH=$checkout/.venv/bin:$PATH
# ---- End of the environment.

exec flexbert "$@"
