"""`spikes.json`: the log of a run's loss spikes and rollbacks."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flexbert.errors import UserError, check_format
from flexbert.system.files import write_json, writing

NAME = "spikes.json"
FORMAT_VERSION = 1


@dataclass
class Spike:
    """Steps in a row whose loss or gradient norm was far above that of the steps before."""

    first: int
    last: int
    loss: float  # the highest
    skipped: bool

    def __str__(self) -> str:
        steps = f"step {self.first}" if self.first == self.last else f"steps {self.first} to {self.last}"
        return f"{steps}, loss {self.loss:,.4f}{', skipped' if self.skipped else ''}"


@dataclass
class Rollback:
    """A return to an earlier checkpoint, after which the run passes over the steps from `first` to `last`."""

    first: int
    last: int
    cause: str
    attempt: int  # from 1, among rollbacks that follow one another closely

    def __str__(self) -> str:
        return f"passed over steps {self.first} to {self.last}, because {self.cause}"


@dataclass
class SpikeLog:
    """The decisions of a run's spike guard."""

    spikes: list[Spike] = field(default_factory=list)
    rollbacks: list[Rollback] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SpikeLog":
        check_format("The record of spikes", stored["format_version"], FORMAT_VERSION)
        return cls([Spike(**each) for each in stored["spikes"]], [Rollback(**each) for each in stored["rollbacks"]])

    @classmethod
    def read(cls, folder: Path) -> "SpikeLog | None":
        try:
            return cls.from_dict(json.loads((folder / NAME).read_bytes()))
        except FileNotFoundError:
            return None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise UserError(f"{folder / NAME} is damaged. Delete it: the checkpoints hold a copy.") from None

    def write(self, folder: Path) -> None:
        """Write the log into `folder`, or remove the file if the log is empty."""
        with writing(folder / NAME):
            if self.spikes or self.rollbacks:
                write_json(folder / NAME, self.to_dict())
            else:
                (folder / NAME).unlink(missing_ok=True)
