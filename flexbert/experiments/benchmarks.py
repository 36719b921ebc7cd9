"""The tasks of `flexbert evaluate`, one row each."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Tuning(NamedTuple):
    lr: float
    weight_decay: float  # decoupled from the learning rate
    epochs: int


@dataclass(frozen=True)
class Benchmark:
    dataset: str  # on the hub, as NAME:CONFIG
    text: str
    text_pair: str | None
    metric: str
    batch_size: int
    base: Tuning
    large: Tuning | None = None
    task: dict[str, Any] = field(default_factory=dict)  # other keys of the `task` section
    eval_splits: tuple[str, ...] = ("validation",)  # CONFIG:SPLIT for one of another config
    warm_start: str | None = None


_GLUE, _SUPER, _MMLU = "nyu-mll/glue", "aps/super_glue", "answerdotai/MLMMLU"
_SENTENCES = ("sentence1", "sentence2")
_INFERENCE = ("premise", "hypothesis")

# GLUE's rates, decays and epochs are those of Table 6 of the ModernBERT paper. All else is upstream's defaults.
# fmt: off
GLUE = {
    "cola": Benchmark(f"{_GLUE}:cola", "sentence", None, "matthews", 32, Tuning(8e-5, 1e-6, 5), Tuning(3e-5, 8e-6, 5)),
    "mnli": Benchmark(f"{_GLUE}:mnli", *_INFERENCE, "accuracy", 64, Tuning(5e-5, 5e-6, 1), Tuning(3e-5, 1e-5, 1),
                      eval_splits=("validation_matched", "validation_mismatched")),
    "mrpc": Benchmark(f"{_GLUE}:mrpc", *_SENTENCES, "f1", 32, Tuning(5e-5, 5e-6, 10), Tuning(8e-5, 5e-6, 2),
                      warm_start="mnli"),
    "qnli": Benchmark(f"{_GLUE}:qnli", "question", "sentence", "accuracy", 16, Tuning(8e-5, 5e-6, 2),
                      Tuning(3e-5, 5e-6, 2)),
    "qqp": Benchmark(f"{_GLUE}:qqp", "question1", "question2", "accuracy", 16, Tuning(5e-5, 5e-6, 10),
                     Tuning(5e-5, 8e-6, 2)),
    "rte": Benchmark(f"{_GLUE}:rte", *_SENTENCES, "accuracy", 16, Tuning(5e-5, 1e-5, 3), Tuning(5e-5, 8e-6, 3),
                     warm_start="mnli"),
    "sst2": Benchmark(f"{_GLUE}:sst2", "sentence", None, "accuracy", 16, Tuning(8e-5, 1e-5, 2), Tuning(1e-5, 1e-6, 3)),
    "stsb": Benchmark(f"{_GLUE}:stsb", *_SENTENCES, "spearman", 32, Tuning(8e-5, 5e-6, 10), Tuning(8e-5, 1e-5, 10),
                      {"kind": "regression"}, warm_start="mnli"),
}
SUPERGLUE = {
    "boolq": Benchmark(f"{_SUPER}:boolq", "question", "passage", "accuracy", 48, Tuning(5e-5, 5e-6, 5)),
    "cb": Benchmark(f"{_SUPER}:cb", *_INFERENCE, "macro_f1", 16, Tuning(1e-5, 1e-5, 30)),
    "copa": Benchmark(f"{_SUPER}:copa", "{premise} What was the {question}?", None, "accuracy", 16,
                      Tuning(1e-5, 5e-6, 30), task={"choices": ["choice1", "choice2"]}, warm_start="swag"),
    "multirc": Benchmark(f"{_SUPER}:multirc", "{paragraph} {question}", "answer", "f1", 48, Tuning(5e-5, 5e-6, 6),
                         task={"group": "{paragraph} {question}"}),
    "rte": GLUE["rte"],
    "wic": Benchmark(f"{_SUPER}:wic", *_SENTENCES, "accuracy", 16, Tuning(3e-5, 3e-6, 3)),
}
OTHERS = {
    "swag": Benchmark("allenai/swag:regular", "sent1", None, "accuracy", 32, Tuning(1e-5, 5e-6, 1),
                      task={"choices": [f"{{sent2}} {{ending{number}}}" for number in range(4)]}),
    "eurlex": Benchmark("coastalcph/lex_glue:eurlex", "text", None, "micro_f1", 32, Tuning(5e-5, 1e-6, 4), None,
                        {"label": "labels", "label_names": list(map(str, range(100))), "max_seq_len": 512},
                        ("test",)),
    "ultrafeedback": Benchmark("rbiswasfc/ultrafeedback-binary-classification:", "{prompt} {sep_token} {response_a}",
                               "response_b", "auroc", 64, Tuning(1e-5, 1e-6, 3), None, {"max_seq_len": 2048},
                               ("test",)),
    "mlmmlu_amateur_semipro": Benchmark(f"{_MMLU}:Amateur", "question", None, "accuracy", 32, Tuning(2e-5, 5e-6, 2),
                                        None, {"choices": "options", "label": "answer_index", "max_seq_len": 384},
                                        ("test", "Semipro:test")),
    "mlmmlu_rookie_reserve": Benchmark(f"{_MMLU}:Rookie", "question", None, "accuracy", 32, Tuning(3e-5, 5e-6, 3),
                                       None, {"choices": "choices", "label": "answer", "max_seq_len": 384},
                                       ("test", "Reserve:test")),
}
# What upstream's own YAML files train with, where that is not the paper's.
UPSTREAM_GLUE = {
    "cola": Tuning(5e-5, 5e-6, 10), "mnli": Tuning(5e-5, 1e-6, 2), "mrpc": Tuning(8e-5, 8e-6, 10),
    "qnli": Tuning(1e-5, 1e-6, 10), "qqp": Tuning(3e-5, 3e-6, 5), "rte": Tuning(1e-5, 1e-5, 3),
    "sst2": Tuning(3e-5, 3e-6, 3), "stsb": Tuning(3e-5, 3e-6, 10),
}
# fmt: on
BENCHMARKS = GLUE | SUPERGLUE | OTHERS
SUITES = {"glue": GLUE, "superglue": SUPERGLUE, "all": BENCHMARKS}
