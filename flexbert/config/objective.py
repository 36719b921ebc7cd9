"""What a run learns."""

from typing import Literal

from flexbert.config.plugins import Choice


class ObjectiveConfig(Choice):
    name: Literal["masked_lm", "supervised"]
    """`supervised` learns the labels of `task`. A plug-in's name works too."""
