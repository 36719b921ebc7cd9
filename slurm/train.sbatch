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
    answer=$(timeout --signal=KILL 30 "$@") && echo "$answer" && return 0
    say "No answer to '$*'." >&2 && sleep $pause
  done
  return 1
}
field() { sed -n "s/.*\b$1=\([^ ]*\).*/\1/p" | head -n 1; }
# One task of an array has the array's own id, by which it would requeue them all.
job_id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
show_job() { SLURM_TIME_FORMAT=%s ask scontrol show job "$job_id"; }

# ---- Environment: load modules, and put flexbert's `composer` on the PATH.
checkout=$(dirname "$(show_job | field Command)")/..
[[ -x $checkout/.venv/bin/composer ]] && PATH=$checkout/.venv/bin:$PATH
# ---- End of the environment.

(($# > 0)) || finish 2 "Name a config: sbatch --nodes N slurm/train.sbatch CONFIG.yaml [key=value ...]"
command -v composer >/dev/null || finish 2 "composer is not on the PATH. Activate flexbert's environment before sbatch."

attempt=${SLURM_RESTART_COUNT:-0}
logs=${FLEXBERT_LOG_DIR:-$PWD/logs}/$SLURM_JOB_ID
export FLEXBERT_ATTEMPT_DIR=$logs/attempt$attempt
mkdir -p "$FLEXBERT_ATTEMPT_DIR" || finish 2 "Set FLEXBERT_LOG_DIR to a folder that all nodes can write to."

# After a preemption, Slurm may start a job again whatever its exit. A run that had ended then stays so.
end_run() {
  compgen -G "$logs/attempt*/preempted" >/dev/null && echo "$1 $2" >"$logs/ended"
  finish "$@"
}
if [[ -s $logs/ended ]]; then
  read -r code message <"$logs/ended" && rm "$logs/ended"
  finish "$code" "Slurm started the job again after its end. $message"
fi

# Sets $job, and notes a preemption. Succeeds if Slurm is cancelling the job to preempt it, which sets both times at once.
is_cancelled_by_preemption() {
  job=$(show_job) || return 1
  local preempted_at ends_at
  preempted_at=$(field PreemptTime <<<"$job") ends_at=$(field EndTime <<<"$job")
  [[ $preempted_at =~ ^[0-9]+$ ]] && touch "$FLEXBERT_ATTEMPT_DIR/preempted" || return 1
  [[ $(field JobState <<<"$job") =~ ^(COMPLETING|PREEMPTED)$ && $ends_at =~ ^[0-9]+$ ]] && ((ends_at - preempted_at <= 1))
}
requeued=
requeue() {
  trap '' TERM # a requeue sends it
  [[ $requeued ]] || { ask scontrol requeue "$job_id" >/dev/null && requeued=yes; }
}

# The ranks watch for this file. A cancelled job may be killed before they have saved, so it requeues at once.
trap 'touch "$FLEXBERT_ATTEMPT_DIR/stop"' USR1
trap 'touch "$FLEXBERT_ATTEMPT_DIR/stop"; is_cancelled_by_preemption && requeue' TERM

mapfile -t nodes < <(ask scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${FLEXBERT_MASTER_ADDR:-$(ask scontrol show node "${nodes[0]}" | field NodeAddr)}
MASTER_PORT=$(python3 -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L 2>/dev/null | grep -c '^GPU')}
export MASTER_PORT RANKS_PER_NODE=${FLEXBERT_RANKS_PER_NODE:-$((gpus > 0 ? gpus : 1))}
export FLEXBERT_GPUS=$gpus # a rank that finds none then refuses the CPU

run_node() {
  local first_rank=$((SLURM_NODEID * RANKS_PER_NODE)) log=$FLEXBERT_ATTEMPT_DIR/rank
  trap '' USR1 # it would kill the launcher and leave the ranks running
  # The launcher kills its ranks 30 s after a SIGTERM, however long the grace time. So only they unblock that signal.
  local block='import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [15]); os.execvp(sys.argv[1], sys.argv[1:])'
  if ((first_rank == 0)); then
    exec > >(trap '' TERM INT && exec tee -a "${log}0.log") 2>&1
  else
    exec >>"$log$first_rank.log" 2>&1
  fi
  exec python3 -c "$block" \
    composer --nproc "$RANKS_PER_NODE" --world_size $((SLURM_JOB_NUM_NODES * RANKS_PER_NODE)) \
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

is_cancelled_by_preemption && must_requeue=yes || must_requeue=
exited() { [[ -e $FLEXBERT_ATTEMPT_DIR/exit-$1 ]]; }
exited 0 && end_run 0 "The run has finished."
exited 2 && end_run 2 "The config or the data has a mistake, so there is no requeue."
exited 4 && end_run 4 "The run was paused, so there is no requeue."
exited 6 && end_run 6 "The run has diverged, so there is no requeue."
code=1
exited 3 && code=3
exited 5 && code=5

[[ $requeued ]] && finish $code "The job was preempted, and is requeued."
[[ $job ]] || finish $code "Slurm does not answer. Submit the job again to go on."
state=$(field JobState <<<"$job")
[[ $must_requeue || $state =~ ^(RUNNING|TIMEOUT)$ || $(field Reason <<<"$job") == TimeLimit ]] ||
  finish $code "Slurm has cancelled or requeued the job itself ($state)."

fruitless=0
for ((earlier = attempt; earlier >= 0; earlier--)); do
  [[ -e $logs/attempt$earlier/saved ]] && break
  [[ -e $logs/attempt$earlier/preempted ]] || ((++fruitless))
done
((fruitless <= ${FLEXBERT_MAX_RESTARTS:-3})) || end_run $code "$fruitless attempts in a row saved nothing. Giving up."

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
requeue || finish $code "Slurm did not requeue the job. Submit it again to go on."
# Only a pending job's nodes can be changed.
[[ $excluded ]] && ask scontrol update JobId="$job_id" ExcNodeList="$(paste -sd, <<<"$excluded")" >/dev/null
exit $code
