"""What a run can learn, one file for each task. `build.py` picks one, and the rest of flexbert names none."""

from flexbert.tasks import (  # noqa: F401  (they register themselves)
    causal_lm,
    classification,
    electra,
    masked_lm,
    multi_label,
    multiple_choice,
    question_answering,
    regression,
    retrieval,
    token_classification,
)
