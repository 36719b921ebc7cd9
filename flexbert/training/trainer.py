"""The training step, and the loop around it."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from flexbert.checkpoint.folder import RunFolder
from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME, checkpoint_name
from flexbert.checkpoint.saver import Saver
from flexbert.checkpoint.start import Start
from flexbert.config.timeline import Clock
from flexbert.data.batch import StepBatch
from flexbert.data.hashing import key_of
from flexbert.data.loader import Loader, RankBatches, Steps
from flexbert.errors import ExitCode, FlexBertError
from flexbert.optim.groups import Thaw
from flexbert.optim.optimizer import scale_and_clip, share_of_norm, update
from flexbert.system.files import write_json
from flexbert.system.progress import activity, phase
from flexbert.system.ranks import fail_together, gather, on_rank_zero, rank, sum_over_ranks, world_size
from flexbert.tasks.task import Learner
from flexbert.training.evaluation import BestScores, Evaluator
from flexbert.training.kernels import resolve_kernels
from flexbert.training.memory import DryRun, MicrobatchSize, release_memory
from flexbert.training.modeling import cost_model
from flexbert.training.monitors import SlowRanks
from flexbert.training.parallel import Parallel
from flexbert.training.reporting import Reporter
from flexbert.training.resolve import ResolvedRun
from flexbert.training.rollback import roll_back
from flexbert.training.rope_schedule import RopeSchedule
from flexbert.training.run import Callback, Run
from flexbert.training.spike_guard import Trouble
from flexbert.training.state import TrainState
from flexbert.training.step import DeviceTimer, QueuedStep, RankStep, StepFlags, StepMetrics, Stopped
from flexbert.watch import slurm
from flexbert.watch.stop import StopRequests

log = logging.getLogger(__name__)


class Trainer:
    """Trains a run, or as much of it as one job gets through. Every rank makes the same calls."""

    def __init__(
        self,
        resolved: ResolvedRun,
        learner: Learner,
        device: torch.device,
        folder: RunFolder | None,
        stop: StopRequests,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.resolved, self.device, self.stop = resolved, device, stop
        self.config = config = resolved.config
        self.plan, self.task = resolved.plan, learner.task
        self.best = BestScores.of_run(resolved.inputs)
        collate = self.task.collator(self.plan, config.train_loader)
        self.kernels = resolve_kernels(resolved, learner.to(device), device)
        self.task.follow(learner.model, Clock(resolved.timeline))
        dry_run = DryRun(learner, collate, self.plan.phase.order.max_seq_len, device)
        last = resolved.start.continued
        microbatch = MicrobatchSize(config, dry_run, last.saved.microbatch if last and last.saved else {})
        self.parallel = Parallel(config, learner, device, dry_run)
        self.state = TrainState(resolved, learner, device, microbatch)
        self.rope_schedule = RopeSchedule(config, learner.model)
        self.thaw = Thaw(learner.model, config.optimizer.freeze)

        batches = RankBatches(self.plan, collate, microbatch.rows, rank(), world_size(), costs=cost_model(config))
        self.loader = Loader(batches, Steps(1, config.skip_steps), config.train_loader, device.type == "cuda")
        self.evaluator = Evaluator(resolved, self.parallel, microbatch)
        self.folder, self.saver = folder, Saver(folder) if folder else None
        self.slow_ranks = SlowRanks()

        self.run = Run(config, learner.model, folder.path if folder else None, step=0, tokens=0)
        self.reporter = Reporter(self.run, self.state, self.plan, callbacks)
        self.state.callbacks = self.reporter.by_name | ({"Scorer": self.best} if self.best else {})
        self.state.check_storable()

        self.reads_late = device.type == "cuda"  # a CPU has finished a step by the time it has queued it
        self.flags = StepFlags()  # as the ranks last agreed on them
        self._unread: QueuedStep | None = None
        self._saved_at = time.monotonic()
        self._norm_before_the_end = math.inf  # of the weights, before the run's last update

    def restore(self, start: Start) -> None:
        """Load the checkpoint that `start` names, and seek the loader to the next step. It works between any steps."""
        self._unread = None
        self.state.restore(start)
        self.reporter.rewind(start.resumes_itself)
        self.task.follow(self.run.model, self.state.clock)
        self._seek()

    def fit(self, eval_first: bool = False) -> None:
        """Train to the end, or to a requested stop and its checkpoint."""
        config, state = self.config, self.state
        with ExitStack() as cleanup, state.microbatch.limiting_the_next_job():
            cleanup.callback(self.loader.close)
            cleanup.enter_context(self.reporter.open())
            if self.saver:
                cleanup.callback(self.saver.close)
                if state.guard.rolls_back and not self.resolved.start.is_in(self.saver.folder.path):
                    self.save()  # so that there is always a checkpoint to go back to
            if eval_first:
                self.evaluate()
            self._since = DeviceTimer(self.device)
            while not (state.is_finished or self.flags.should_exit):
                before = state.clock
                activity.stage, activity.step = "step", before.step + 1
                self.train_step(self._next_batch())
                if self.saver:
                    self.saver.reserve(state.optimizer)

                evaluates = state.clock.crossed(config.eval_interval, before) or state.is_finished
                saves = state.clock.crossed(config.save_interval, before)
                if self.reads_late and not (evaluates or saves or any(self.flags) or state.guard.trouble):
                    continue  # the next step reports this one
                self.report(evaluates)
                if state.is_finished or self.flags.ended:
                    state.guard.check_end(state.clock, self._weight_norm(), self._norm_before_the_end)
                if state.guard.trouble:
                    self.roll_back(state.guard.trouble)
                elif saves or any(self.flags) or state.is_finished:
                    self.save()
                self._since = DeviceTimer(self.device)
            activity.stage = "save"
            self.finish_saving()
            activity.mark("closing the loader and the logs")
        gather(None)  # or a launcher might kill rank 0, for another's exit code, while it is still logging
        if state.ema:
            state.ema.swap()  # the caller gets the weights that the checkpoint has
        if self._is_interrupted:
            raise self._stop_error()

    def train_step(self, batch: StepBatch) -> None:
        """Queue one step on the device. The host waits only for the step before it."""
        state, before = self.state, self.state.clock
        self.rope_schedule.follow(before)
        self.task.begin_step(batch, self.device)
        while not (passes := self._forward_backward(batch)):
            batch = self._reload_with_smaller_microbatches()

        # Log the previous step while the GPU runs this one. The weights are still that step's.
        self.report()

        # One small all-reduce: the loss, the metrics, the gradient's norm and the flags.
        activity.mark("update")
        still_frozen = self.thaw.drop_gradients(before)
        trained = [parameter for parameter in state.names if parameter.grad is not None]
        on_device = passes.sums | {"gradient_squares": share_of_norm([parameter.grad for parameter in trained])}
        is_saved = bool(self.saver and self.saver.is_done)
        host_flags = self._own_flags(batch)._asdict() | self.slow_ranks.own | {"saved": is_saved}
        metrics = StepMetrics(on_device, host_flags, self.device, state.source_losses.take())

        # Clip, guard and update. A bad step cancels itself on the device, so nothing is lost by learning of it late.
        scale = passes.estimated_targets / metrics["targets"].clamp(min=1) / state.loss_scale.value
        norm = metrics["gradient_squares"].sqrt() * scale
        scale_and_clip(trained, scale, norm, self.config.algorithms.gradient_clipping)
        state.guard.enter(self.resolved.stage_at(batch.step, self.task.stage, still_frozen))
        state.guard.follow_source(self.plan.phase.only_source_at(batch.step))
        spike = state.guard.is_spike(metrics["loss"] / metrics["targets"], norm)
        cancel = ~(metrics["loss"] + norm).isfinite() | (metrics["targets"] == 0) | (metrics["failed"] > 0)
        after = self.resolved.clock_after(before, batch)
        self._norm_before_the_end = self._weight_norm() if after.done >= 1 else math.inf
        with self.task.updating(self.run.model):
            update(state.optimizer, state.schedule(before), cancel | (spike & state.guard.skips))
        state.loss_scale.update(overflowed=~norm.isfinite())
        measurements = self.reporter.measure(batch.step) | {"grad_norm": norm, "spike": spike}
        state.optimizer.zero_grad()

        state.clock = after
        if state.ema:
            state.ema.update(before, state.clock)
        times = self._since, passes.forward_done, self.loader.waited
        self._unread = QueuedStep(batch, before, state.clock, metrics, list(passes.sums), measurements, *times)
        self._since = self._unread.ended
        activity.mark("end of the step")

    def _forward_backward(self, batch: StepBatch) -> RankStep | None:
        """Have the task compute this rank's gradients. No rank knows the step's targets yet, so they are estimated.

        Return None if the GPU ran out of memory, and the step can start again with smaller microbatches.
        """
        state, estimated_targets = self.state, max(1, self.task.estimate_targets(batch))
        self._seed_dropout(batch.step)
        step = RankStep(
            batch.microbatches(), self.parallel, state.source_losses, estimated_targets, state.loss_scale.value
        )
        try:
            self.task.forward_backward(step)
        except torch.OutOfMemoryError:
            if self.parallel.can_restart_step and state.microbatch.shrink(batch):
                return None
            raise
        return step

    def _reload_with_smaller_microbatches(self) -> StepBatch:
        """After running out of memory, drop the partial gradients and return the batch in smaller microbatches."""
        self.state.learner.zero_grad()
        self.state.source_losses.take()
        release_memory()
        self.loader.batches.microbatch_size = self.state.microbatch.rows
        self._seek()
        return next(self.loader)

    def report(self, evaluates: bool = False) -> None:
        """Wait for the last queued step's metrics, check them for spikes, evaluate if asked to, and log them."""
        step, self._unread, state = self._unread, None, self.state
        if step is None or state.guard.trouble:
            return
        values = step.read()
        self._agree_on_flags(step.metrics, step.batch)
        if self.saver and any(step.metrics.by_rank()["saved"]):
            self.saver.is_writing = False
            self.reporter.after_save()
        values |= state.guard.observe(step, values["grad_norm"], bool(values.pop("spike")), values["loss"])
        if state.guard.trouble:
            return
        self.slow_ranks.observe(step)
        state.seconds += step.seconds
        values |= self.rope_schedule.metrics(step.before)
        values |= state.source_losses.metrics(step.batch.step, step.metrics.sums)
        with self.slow_ranks.counting(not self.reads_late):  # meanwhile a GPU is busy with the next step
            self.reporter.after_step(step, values)
        scores = self.evaluate() if evaluates and not self._is_interrupted else {}
        if scores and self.best:
            self._keep_if_best(self.best, scores)
        self.reporter.log_step()
        if world_size() == 1 and self.run.stop_requested:  # there is nobody to agree with
            self.flags = self.flags._replace(ended=True)

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Return the scores of each set. A request to stop interrupts any evaluation but the final one."""

        def should_go_on(batch: StepBatch) -> bool:
            """Share stop requests and errors among the ranks, and return whether to go on evaluating."""
            self._agree_on_flags(StepMetrics({}, self._own_flags(batch)._asdict(), self.device), batch)
            return not self._is_interrupted

        self.rope_schedule.follow(self.state.clock)
        with self.state.averaged():
            scores = self.evaluator.score_sets(should_go_on)
            probed = {} if self._is_interrupted else self.evaluator.score_probes()
            if scores or probed:
                self.reporter.after_eval(scores, probed)
        return scores

    def save(self, best: bool = False) -> None:
        """Copy the state to the host, and write it in the background. Call it on all ranks.

        With `best`, write the best checkpoint instead, which has no optimizer state, and wait for it.
        """
        if self.saver:
            name = BEST_NAME if best else checkpoint_name(self.state.clock.epoch, self.state.clock.step)
            with phase(f"Saving {self.saver.folder.path / name}", stage="save"):
                self.finish_saving()
                copy = self.state.snapshot(self.kernels, best, self.saver.buffers)
                self.saver.write(name, copy, first=self.reporter.flush)
                if best:
                    self.saver.wait()
        if not best:
            self._saved_at, self.flags = time.monotonic(), self.flags._replace(save_wanted=False)

    def finish_saving(self) -> None:
        """Wait until the checkpoint that is being written, if any, is on disk."""
        if self.saver and self.saver.is_writing:
            self.saver.wait()
            self.reporter.after_save()

    def roll_back(self, trouble: Trouble) -> None:
        """Go on from the last good checkpoint, or else raise an error that says what to change."""
        with phase("Looking for the last good checkpoint", stage="save"):
            self.finish_saving()
            guard, earliest = self.state.guard, self.plan.phase.steps_before
            self.restore(on_rank_zero(lambda: roll_back(self.config, guard, trouble, self.folder, earliest)))
        self.reporter.after_rollback()

    @property
    def _is_interrupted(self) -> bool:
        """Whether a signal or a person has asked the run to stop before its end."""
        return (self.flags.stopped or self.flags.paused) and not self.state.is_finished

    def _next_batch(self) -> StepBatch:
        """Return the next step's batch. If the task has entered a new stage, the prefetched ones are dropped."""
        stage = self.task.stage
        self.task.follow(self.run.model, self.state.clock)
        if self.task.stage != stage:
            log.info(f"The objective's {self.task.stage} stage starts after step {self.state.clock.step}.")
            self._seek()
        return next(self.loader)

    def _seek(self) -> None:
        """Move the loader to the step after the clock, leaving out the steps that are skipped."""
        rollbacks = [(each.first, each.last) for each in self.state.guard.log.rollbacks]
        self.loader.seek(Steps(self.state.clock.step + 1, [*self.config.skip_steps, *rollbacks]))

    def _keep_if_best(self, best: BestScores, scores: dict[str, dict[str, float]]) -> None:
        """Save the best checkpoint if these scores are the best so far, and stop early once patience runs out."""
        if best.update(scores, self.run.step) and (folder := self.run.folder):
            self.save(best=True)
            on_rank_zero(lambda: write_json(folder / SCORES_NAME, best.best))
        if not self.state.clock.has_reached(self.resolved.warmup):
            best.misses = 0  # at a low learning rate, no gain is no reason to stop
        if best.has_run_out_of_patience and not self.state.is_finished:
            log.info(f"Stopping early: {best.metric} was best at step {best.best['step']}.")
            self.state.ended_early = True

    def _weight_norm(self) -> float:
        """Return the L2 norm of all the weights. Call it on all ranks; it waits for the device."""
        return sum_over_ranks(share_of_norm([parameter.detach() for parameter in self.state.names])).sqrt().item()

    def _seed_dropout(self, step: int) -> None:
        """Seed dropout from the step and the rank, so that a resumed run repeats an unbroken one."""
        seed = int(key_of("dropout", self.config.seed, step, rank()))
        torch.default_generator.manual_seed(seed)
        if self.device.type in ("cuda", "mps"):
            torch.get_device_module(self.device).manual_seed(seed)

    def _own_flags(self, batch: StepBatch) -> StepFlags:
        """Return this rank's reasons to stop or save, before they are combined with the other ranks'."""
        interval = self.config.save_interval
        return StepFlags(
            failed=bool(self._own_error(batch)),
            stopped=self.stop.code == ExitCode.STOPPED,
            paused=self.stop.code == ExitCode.PAUSED,
            ended=self.run.stop_requested,
            save_wanted=interval.unit == "sec" and 0 < interval.value <= time.monotonic() - self._saved_at,
        )

    def _own_error(self, batch: StepBatch) -> FlexBertError | None:
        """Return this rank's pending error from loading `batch`, from logging or from the background save, if any."""
        return batch.error or self.reporter.error or (self.saver.error if self.saver else None)

    def _agree_on_flags(self, metrics: StepMetrics, batch: StepBatch) -> None:
        """Set `flags` to those of all ranks combined. If any rank has an error, all of them raise it."""
        self.flags = metrics.flags()
        if self.flags.failed:
            fail_together(self._own_error(batch))

    def _stop_error(self) -> FlexBertError:
        """Return the `Stopped` exception, with its exit code, for a run that a signal or a person has interrupted."""
        requeues = not self.flags.paused and slurm.stop_file()
        then = "Its job requeues itself, unless it was cancelled." if requeues else "Start it again to go on."
        code = ExitCode.PAUSED if self.flags.paused else ExitCode.STOPPED
        return Stopped(f"The run stopped after step {self.run.step}. {then}", code)
