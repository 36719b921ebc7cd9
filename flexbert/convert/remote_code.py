"""The config.json of an export with its own modeling file, for `trust_remote_code`. We never import that copy."""

from typing import TYPE_CHECKING, Any

from flexbert.config.model import FlexBertConfig
from flexbert.config.section import parse
from flexbert.convert import huggingface
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import check_format

if TYPE_CHECKING:
    from flexbert.convert.export import SavableModel

MODEL_TYPE, MODULE, FORMAT_VERSION = "flexbert", "modeling_flexbert", 1

_RUNTIME_OPTIONS = (
    *("residual_dtype", "compile_model", "attention_backend", "kernels", "use_fa2"),
    *("deterministic", "deterministic_fa2", "cuda_graphs"),
)
_STORED_ELSEWHERE = ("num_labels", "target_mean", "target_std")  # in id2label, and in the classifier's weights
_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForMultipleChoice", "ForQuestionAnswering")


def is_ours(stored: dict[str, Any]) -> bool:
    """Return whether `config_for` wrote this config.json."""
    return stored.get("model_type") == MODEL_TYPE and "flexbert_format_version" in stored


def config_for(
    config: FlexBertConfig, head: "type[SavableModel]", labels: list[str], tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """Return the config.json for modeling_flexbert.py. The arguments are those of `huggingface.config_for`."""
    options = {key: value for key, value in config.to_dict().items() if key not in _RUNTIME_OPTIONS + _STORED_ELSEWHERE}
    if not head.is_fine_tuned:  # so that a new classifier starts from the language model's head
        options |= {f"head_class_{part}": options[f"head_pred_{part}"] for part in ("act", "bias", "norm")}
        options["pooling_type"] = "last" if config.causal_mask else config.pooling_type
    suffixes = ["ForCausalLM" if config.causal_mask else "ForMaskedLM", *_CLASSIFIERS]
    classes = {"AutoConfig": "Config", "AutoModel": "Model"} | {f"AutoModel{name}": name for name in suffixes}
    return {
        "model_type": MODEL_TYPE,
        "flexbert_format_version": FORMAT_VERSION,
        "architectures": [f"FlexBert{head.transformers_suffix or 'Model'}"],
        "auto_map": {auto: f"{MODULE}.FlexBert{name}" for auto, name in classes.items()},
        **options,
        **huggingface.token_ids(config, tokenizer),
        **huggingface.label_names(config, head, labels),
        "use_cache": False,
    }


def config_from(stored: dict[str, Any], origin: object) -> FlexBertConfig:
    """Return our config for such a config.json. transformers may have saved it again, with keys of its own."""
    check_format(str(origin), stored["flexbert_format_version"], FORMAT_VERSION)
    options = {key: value for key, value in stored.items() if key in FlexBertConfig.model_fields}
    labels = {"num_labels": len(stored["id2label"])} if stored.get("id2label") else {}
    return parse(FlexBertConfig, {"pad_token_id": None} | options | labels, origin)
