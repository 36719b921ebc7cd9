"""The `model` section: which family of model, with which options, from which weights."""

from typing import Any, Literal

from pydantic import Field, PrivateAttr

from flexbert.config.model import FlexBertConfig
from flexbert.config.section import Section, Switch, parse

DEFAULT_PRETRAINED = "bert-base-uncased"

_MOSAIC_BERT = {
    "bert_layer": "postnorm", "attention_layer": "alibi", "mlp_layer": "glu", "embedding_layer": "sans_pos",
    "normalization": "layernorm", "head_pred_act": "gelu", "head_class_act": "tanh",
    **dict.fromkeys(("attn_qkv_bias", "attn_out_bias", "mlp_out_bias", "head_pred_bias", "head_class_bias"), True),
}  # fmt: skip


def mosaic_bert_options(options: dict[str, Any]) -> dict[str, Any]:
    """Translate MosaicBERT's options into those of the FlexBERT that is the same model."""
    options = {key: value for key, value in options.items() if key != "alibi_starting_size"}
    dropout = options.get("hidden_dropout_prob", 0.1)
    classifier_dropout = options.get("classifier_dropout")
    has_token_types = options.pop("token_type_embeddings", True)
    return {
        **_MOSAIC_BERT,
        **dict.fromkeys(("embed_dropout_prob", "attn_out_dropout_prob", "mlp_dropout_prob"), dropout),
        "head_class_dropout": dropout if classifier_dropout is None else classifier_dropout,
        "num_token_types": options.get("type_vocab_size", 2) if has_token_types else 0,
        "init_std": options.get("initializer_range", 0.02),
        **options,
    }


class ModelSection(Section):
    no_effect = frozenset({"recompute_metric_loss"})

    name: Literal["flex_bert", "mosaic_bert", "hf_bert", "flex_gpt", "flex_bert_to_gpt", "flex_gpt_to_bert"] = (
        "mosaic_bert"
    )
    """`hf_bert` is any encoder of transformers. The others share ours; those that end in `gpt` are causal."""
    options: dict[str, Any] = Field(alias="model_config", default_factory=dict)
    """The architecture. For `hf_bert`, changes to the model's own config."""
    pretrained_checkpoint: str | None = None
    """The weights, architecture and tokenizer to start from: a checkpoint, a folder or a hub name."""
    pretrained_model_name: str | None = None
    """`hf_bert`'s model; for the others, the source of sizes that are not given. `bert-base-uncased` by default."""
    use_pretrained: Switch = False
    """Start from the weights of `pretrained_model_name`."""
    tokenizer_name: str | None = None
    """A tokenizer's folder or hub name. By default, that of the pretrained model."""
    gradient_checkpointing: Switch = False
    """Recompute each block in the backward pass, to save memory."""
    disable_train_metrics: bool = False
    """Do not log accuracy on training batches."""

    _architecture: FlexBertConfig | None = PrivateAttr(None)

    @property
    def pretrained_name(self) -> str:
        return self.pretrained_model_name or DEFAULT_PRETRAINED

    @property
    def pretrained_source(self) -> str | None:
        """The checkpoint, folder or hub name to load initial weights from, if any.

        It is None for `hf_bert` with `use_pretrained` alone, whose weights transformers loads.
        """
        uses_name = self.use_pretrained and self.name != "hf_bert"
        return self.pretrained_checkpoint or (self.pretrained_name if uses_name else None)

    @property
    def stated_causality(self) -> set[bool]:
        """The answers of `name` and `causal_mask` to "is it causal?": empty if neither says, two if they clash."""
        by_name = self.name.endswith("gpt") if "gpt" in self.name else None
        return {bool(each) for each in (by_name, self.options.get("causal_mask")) if each is not None}

    @property
    def architecture(self) -> FlexBertConfig:
        """The resolved architecture; before a run is resolved, the one that `model_config` alone gives."""
        return self._architecture or self.build_architecture()

    def with_architecture(self, architecture: FlexBertConfig) -> "ModelSection":
        """Return a copy whose `architecture` is this resolved one."""
        copy = self.replace()
        copy._architecture = architecture
        return copy

    def build_architecture(
        self, pretrained: FlexBertConfig | None = None, sizes: dict[str, Any] | None = None
    ) -> FlexBertConfig:
        """Return the architecture: `model_config` merged over `pretrained`, or else over `sizes` and the defaults."""
        if pretrained:
            base = pretrained.to_dict()
            nested = {key: base[key] | (self.options.get(key) or {}) for key in ("norm_kwargs", "loss_kwargs")}
            options = base | self.options | nested
        else:
            options = {"normalization": "layernorm", **(sizes or {}), **self.options}
            options = mosaic_bert_options(options) if self.name == "mosaic_bert" else options
        return parse(FlexBertConfig, options, "The config", within="model.model_config")


class GrowthConfig(Section):
    no_effect = frozenset({"checkpoint_cfg"})  # the checkpoint itself tells its shapes

    checkpoint_load_path: str
    """The smaller model: a checkpoint, a run's folder, a hub name, or the folder that holds its run."""
    checkpoint_run_name: str | None = None
    """That run's name, in the last case."""
    mode: Literal["tile_weights_from_middle", "tile_weights_from_edge", "center_weights"] = "tile_weights_from_middle"
    """How the small weights fill the large ones."""

    @property
    def source(self) -> str:
        """The smaller model's path: `checkpoint_load_path`, joined with `checkpoint_run_name` if that is set."""
        return "/".join(filter(None, [self.checkpoint_load_path, self.checkpoint_run_name]))
