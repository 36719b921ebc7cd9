"""`flexbert init`: the starting files of a project, scaled to a budget of tokens."""

import re
from importlib.resources import files

from flexbert.config.duration import Duration
from flexbert.errors import UserError

RECIPE_NAME = "recipe.yaml"
_RECIPE_COMMENT = "# Each stage starts from the end of the one before. Any other key here applies to all stages."
_LATER_STAGES = {
    "base": ["context-extension.yaml", "decay.yaml"],
    "retriever": ["context-extension.yaml", "decay.yaml", "embed-pairs.yaml", "embed-negatives.yaml"],
}
_NAMES_IN_YAMLS = {"base-pretrain.yaml": "config.yaml", "base-context-extension.yaml": "context-extension.yaml"}
_TOKENS = re.compile(r"\b(\d[\d_]*)tok\b")
_LENGTH = re.compile(r"(?m)^max_duration: (\S+)")
_BATCH_OR_INTERVAL = re.compile(
    r"(global_train_batch_size|batch_size_warmup_global_min_size|\w+_interval): (\d+)(?=ba|\n)"
)
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_BUDGETS = (10**4, 10**14)


def project_files(template: str, tokens: str | None = None) -> dict[str, str]:
    """Return the text of each file by its name: config.yaml, any later stages with their recipe, and Slurm's scripts.

    Args:
        template: The name of one of the templates.
        tokens: The tokens of all pretraining stages together, such as `20B`.
    """

    def read(name: str) -> str:
        return (files("flexbert") / "templates" / name).read_text("utf-8")

    later = _LATER_STAGES.get(template, [])
    stages = {"config.yaml": read("base.yaml" if later else f"{template}.yaml")} | {name: read(name) for name in later}
    for theirs, ours in _NAMES_IN_YAMLS.items():  # the templates are copies of the files under yamls/
        stages = {name: text.replace(f"extends: {theirs}", f"extends: {ours}") for name, text in stages.items()}
    if tokens:
        stages = _scaled(stages, _parse_budget(tokens))
    if later:
        stages[RECIPE_NAME] = f"{_RECIPE_COMMENT}\nstages: [{', '.join(stages)}]\n"
    return stages | {name: read(name) for name in ("train.sbatch", "data.sbatch")}


def _parse_budget(text: str) -> int:
    """Return the number in a text such as `20B`, `1.5T`, `2e10` or `20_000_000_000tok`."""
    found = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbt]?)(?:tok)?", text.strip().lower())
    tokens = float(found[1].replace("_", "")) * _SUFFIXES[found[2]] if found else 0
    if not _BUDGETS[0] <= tokens <= _BUDGETS[1]:
        raise UserError(f"--tokens is {text!r}. Give a number of tokens from 10k to 100T, such as 20B or 2e10.")
    return round(tokens)


def _scaled(stages: dict[str, str], budget: int) -> dict[str, str]:
    """Return the stages' texts with all their counts of tokens scaled by one factor, so that they train on `budget`.

    Under a smaller budget, the batch size and the number of steps each shrink by the square root of that factor. A
    stage that is measured in epochs or steps stays as it is, unless it is the only one.
    """
    lengths = {name: Duration.parse(_LENGTH.findall(text)[0]) for name, text in stages.items()}
    in_tokens = {name: length.value for name, length in lengths.items() if length.unit == "tok"}
    if not in_tokens:
        return {name: _LENGTH.sub(f"max_duration: {budget:_}tok", text) for name, text in stages.items()}
    factor = budget / sum(in_tokens.values())
    root = min(1, factor) ** 0.5

    def scale(text: str) -> str:
        text = _TOKENS.sub(lambda found: f"{round(int(found[1]) * factor):_}tok", text)
        text = _BATCH_OR_INTERVAL.sub(lambda found: f"{found[1]}: {max(1, round(int(found[2]) * root))}", text)
        return f"# Scaled by {factor:.3g}, for a budget of {budget:,} tokens.\n{text}"

    return {name: scale(text) if name in in_tokens else text for name, text in stages.items()}
