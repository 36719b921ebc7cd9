"""How a run is doing, from the files in its folder."""

import time
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from flexbert.errors import ExitCode, UserError
from flexbert.watch.board import Board, Heartbeat
from flexbert.watch.metrics_file import read_backwards
from flexbert.watch.spikes import SpikeLog

_SILENT_SECONDS = 60  # many missed beats, and room for clocks that differ between machines
_RECENT_STEPS = 50
_ENDINGS = {
    ExitCode.FINISHED: "finished",
    ExitCode.STOPPED: "stopped",
    ExitCode.PAUSED: "stopped",
    ExitCode.STALLED: "stalled",
}


def run_status(folder: Path) -> dict[str, Any]:
    beats = [beat for board in Board.of_run(folder) if (beat := board.heartbeat(0))]
    recent = list(islice(read_backwards(folder), _RECENT_STEPS))
    if not beats and not recent:
        if any(folder.glob("*.pt")):
            return {"state": "stopped", "detail": "it holds checkpoints, and flexbert has not trained here yet"}
        raise UserError(f"{folder} is not a run's folder: it has no metrics.jsonl. Name the config's save_folder.")

    def standing(beat: Heartbeat) -> tuple[bool, bool, float]:
        """A job that was refused the folder, or was given a shorter max_duration, has left a heartbeat too."""
        found_it_done = beat.exit_code == ExitCode.FINISHED and bool(recent) and recent[0]["done"] >= 1
        return _is_alive(beat), beat.owns_run or found_it_done, beat.time

    beat = max(beats, key=standing, default=None)
    status: dict[str, Any] = dict(zip(("state", "detail"), _state(beat, recent), strict=True))
    if recent:
        status |= {key: recent[0][key] for key in ("step", "tokens", "loss", "done")}
        seconds = sum(each["seconds"] for each in recent)
        status["tokens_per_second"] = sum(each["batch_tokens"] for each in recent) / seconds
    if len(recent) > 1 and recent[-1]["done"] < recent[0]["done"] < 1:
        pace = (recent[0]["done"] - recent[-1]["done"]) / sum(each["seconds"] for each in recent[:-1])
        status["seconds_left"] = (1 - recent[0]["done"]) / pace
    if beat and beat.slow_ranks:
        status["slow_ranks"] = beat.slow_ranks
    if decisions := SpikeLog.read(folder):
        status |= asdict(decisions)
        status["skipped_steps"] = sum(each.last - each.first + 1 for each in decisions.spikes if each.skipped)
    if reports := sorted(folder.glob("stall-report-*.txt")):
        status["last_report"] = str(reports[-1])
    return status


def _is_alive(beat: Heartbeat) -> bool:
    return beat.exit_code is None and not beat.died_here and time.time() - beat.time < _SILENT_SECONDS


def _state(beat: Heartbeat | None, recent: list[dict[str, Any]]) -> tuple[str, str]:
    if beat is None:
        return "finished" if recent[0]["done"] >= 1 else "stopped", ""
    if beat.exit_code is not None:
        return _ENDINGS.get(ExitCode(beat.exit_code), "failed"), beat.error or ""
    where = f"{beat.place}, on {beat.host}"
    if beat.died_here:
        return "killed", f"last seen in {where}"
    if not _is_alive(beat):
        return "stalled", f"frozen or killed: no heartbeat for {time.time() - beat.time:.0f} s; last seen in {where}"
    if beat.idle > min(_SILENT_SECONDS, beat.limit / 2 or _SILENT_SECONDS) and beat.stage != "start-up":
        return "stalled", f"no progress for {beat.idle:.0f} s in {where}"
    return "running", f"on {beat.host}" if beat.stage == "step" else where  # the metrics have a newer step
