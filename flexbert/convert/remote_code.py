"""The config.json of a folder that brings its own modeling file, for `trust_remote_code`. We never import that copy."""

from typing import Any

from flexbert.config.model import FlexBertConfig
from flexbert.config.section import parse
from flexbert.convert import huggingface
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import check_format
from flexbert.model.tasks import LANGUAGE_MODELS

MODEL_TYPE, MODULE, FORMAT_VERSION = "flexbert", "modeling_flexbert", 1

_HOW_IT_RAN = (
    *("residual_dtype", "compile_model", "attention_backend", "kernels", "use_fa2"),
    *("deterministic", "deterministic_fa2", "cuda_graphs"),
)
_SAID_ELSEWHERE = ("num_labels", "target_mean", "target_std")  # by id2label, and by the classifier's weights


def config_for(config: FlexBertConfig, task: str, labels: list[str], tokenizer: Tokenizer | None) -> dict[str, Any]:
    options = {key: value for key, value in config.to_dict().items() if key not in _HOW_IT_RAN + _SAID_ELSEWHERE}
    if task in LANGUAGE_MODELS:  # so that a new classifier starts from this head
        options |= {f"head_class_{part}": options[f"head_pred_{part}"] for part in ("act", "bias", "norm")}
        options["pooling_type"] = "last" if config.causal_mask else config.pooling_type
    unfit = "masked_lm" if config.causal_mask else "causal_lm"
    heads = [name for each, name in huggingface.CLASSES.items() if each != unfit]
    classes = {"AutoConfig": "Config", "AutoModel": "Model"} | {f"AutoModelFor{name}": f"For{name}" for name in heads}
    return {
        "model_type": MODEL_TYPE,
        "flexbert_format_version": FORMAT_VERSION,
        "architectures": [f"FlexBertFor{huggingface.CLASSES[task]}"],
        "auto_map": {auto: f"{MODULE}.FlexBert{name}" for auto, name in classes.items()},
        **options,
        **huggingface.token_ids(config, tokenizer),
        **huggingface.label_names(config, task, labels),
        "use_cache": False,
    }


def config_from(stored: dict[str, Any], origin: object) -> FlexBertConfig:
    """transformers may have saved it again, with keys of its own."""
    check_format(str(origin), stored.get("flexbert_format_version", FORMAT_VERSION), FORMAT_VERSION)
    options = {key: value for key, value in stored.items() if key in FlexBertConfig.model_fields}
    labels = {"num_labels": len(stored["id2label"])} if stored.get("id2label") else {}
    return parse(FlexBertConfig, {"pad_token_id": None} | options | labels, origin)
