#!/usr/bin/env bash
# Usage: sbatch --nodes N slurm/train.sbatch CONFIG.yaml [key=value ...]
#
# Carries one run to its end, through time limits, preemption, crashes and stalls.
# A site changes the #SBATCH lines and the environment block. docs/slurm.md has the rest.

#SBATCH --job-name=flexbert
#SBATCH --time=10:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for one step and one save.
#SBATCH --signal=B:USR1@300
##SBATCH --partition=YOUR_PARTITION
##SBATCH --gpus-per-node=8

set -uo pipefail
say() { echo "$(date '+%F %T') train.sbatch: $*"; }
finish() { say "$2" && exit "$1"; }
# A busy controller times out. That is no answer, so ask again, for about four minutes.
ask() {
  local pause answer
  for pause in 1 1 2 4 8 15 15 15 30 30 30 30 30 0; do
    answer=$(timeout --signal=KILL 30 "$@") && echo "$answer" && return
    say "No answer to '$*'." >&2 && sleep $pause
  done
  return 1
}
field() { sed -n "s/.*\b$1=\([^ ]*\).*/\1/p" | head -n 1; }
# One task of an array has the array's own id, by which it would requeue them all.
job_id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
job_field() { ask scontrol show job "$job_id" | field "$1"; }

# ---- Environment: load modules, and put flexbert's `composer` on the PATH.
checkout=$(dirname "$(job_field Command)")/..
[[ -x $checkout/.venv/bin/composer ]] && PATH=$checkout/.venv/bin:$PATH
# ---- End of the environment.

(($# > 0)) || finish 2 "Name a config: sbatch --nodes N slurm/train.sbatch CONFIG.yaml [key=value ...]"
command -v composer >/dev/null || finish 2 "composer is not on the PATH. Activate flexbert's environment before sbatch."

attempt=${SLURM_RESTART_COUNT:-0}
logs=${FLEXBERT_LOG_DIR:-$PWD/logs}/$SLURM_JOB_ID
export FLEXBERT_ATTEMPT_DIR=$logs/attempt$attempt
mkdir -p "$FLEXBERT_ATTEMPT_DIR" || finish 2 "Set FLEXBERT_LOG_DIR to a folder that all nodes can write to."

# A file, not a signal: the launcher would give the ranks only 30 s after SIGTERM.
trap 'touch "$FLEXBERT_ATTEMPT_DIR/stop"' USR1 TERM

mapfile -t nodes < <(ask scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${FLEXBERT_MASTER_ADDR:-$(ask scontrol show node "${nodes[0]}" | field NodeAddr)}
MASTER_PORT=$(python3 -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L 2>/dev/null | grep -c '^GPU')}
export MASTER_PORT RANKS_PER_NODE=${FLEXBERT_RANKS_PER_NODE:-$((gpus > 0 ? gpus : 1))}
export FLEXBERT_GPUS=$gpus # a rank that finds none then refuses the CPU

run_node() {
  local first_rank=$((SLURM_NODEID * RANKS_PER_NODE)) log=$FLEXBERT_ATTEMPT_DIR/rank
  trap '' USR1 # it would kill the launcher and leave the ranks running
  if ((first_rank == 0)); then
    exec > >(trap '' TERM INT && exec tee -a "${log}0.log") 2>&1
  else
    exec >>"$log$first_rank.log" 2>&1
  fi
  exec composer --nproc "$RANKS_PER_NODE" --world_size $((SLURM_JOB_NUM_NODES * RANKS_PER_NODE)) \
    --node_rank "$SLURM_NODEID" --base_rank "$first_rank" --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" \
    --stdout "$log{rank}.log" --stderr "$log{rank}.log" -m flexbert.main "$@"
}

say "Attempt $attempt on $SLURM_JOB_NODELIST, $RANKS_PER_NODE ranks a node. Logs: $FLEXBERT_ATTEMPT_DIR"
# Once one node has ended, the others get 20 s to write their report.
# Unless it asks, a step gets neither the GPUs that --exclusive implies nor, after `sbatch --export`, our variables.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=0 --wait=20 \
  --export=ALL ${SLURM_GPUS_ON_NODE:+"--gpus-per-node=$SLURM_GPUS_ON_NODE"} \
  bash -c "$(declare -f run_node); run_node \"\$@\"" run_node "$@" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done # a trapped signal interrupts `wait`

exited() { [[ -e $FLEXBERT_ATTEMPT_DIR/exit-$1 ]]; }
exited 0 && finish 0 "The run has finished."
exited 2 && finish 2 "The config or the data has a mistake, so there is no requeue."
exited 4 && finish 4 "The run was paused, so there is no requeue."
exited 6 && finish 6 "The run has diverged, so there is no requeue."
code=1
exited 3 && code=3
exited 5 && code=5

job=$(ask scontrol show job "$job_id") || finish $code "Slurm does not answer. Submit the job again to go on."
state=$(field JobState <<<"$job")
[[ $state =~ ^(RUNNING|TIMEOUT|PREEMPTED)$ || $(field Reason <<<"$job") == TimeLimit ]] ||
  finish $code "Slurm has cancelled or requeued the job itself ($state)."

fruitless=0
while ((fruitless <= attempt)) && [[ ! -e $logs/attempt$((attempt - fruitless))/saved ]]; do ((++fruitless)); done
((fruitless <= ${FLEXBERT_MAX_RESTARTS:-3})) || finish $code "$fruitless attempts in a row saved nothing. Giving up."

# The ranks name those that stalled, died or were slow. A host counts once in each attempt.
for file in "$FLEXBERT_ATTEMPT_DIR"/blamed-rank*; do
  [[ -e $file ]] && echo "${nodes[${file##*-rank} / RANKS_PER_NODE]}"
done | sort -u >"$FLEXBERT_ATTEMPT_DIR/blamed-hosts"
blamed=$(sort "$logs"/attempt*/blamed-hosts | uniq -c | awk -v n="${FLEXBERT_EXCLUDE_AFTER:-2}" 'n && $1 >= n {print $2}')
excluded=
if [[ $blamed ]]; then
  excluded=$({ echo "$blamed" && scontrol show hostnames "$(field ExcNodeList <<<"$job")"; } | grep -vxF '(null)' | sort -u)
  others=$(ask sinfo --noheader --Node --format=%N --partition="$SLURM_JOB_PARTITION" | grep -cvxF "$excluded")
  if ((others >= SLURM_JOB_NUM_NODES)); then
    say "Excluding $(paste -sd, <<<"$blamed"), blamed in several attempts."
  else
    say "Keeping $(paste -sd, <<<"$blamed"), though blamed in several attempts: the partition has too few other nodes."
    excluded=
  fi
fi

say "Exit code $code. Requeueing."
trap '' TERM # a requeue sends it, and only a pending job's nodes can be changed
ask scontrol requeue "$job_id" >/dev/null || finish $code "Slurm did not requeue the job. Submit it again to go on."
[[ $excluded ]] && ask scontrol update JobId="$job_id" ExcNodeList="$(paste -sd, <<<"$excluded")" >/dev/null
exit $code
