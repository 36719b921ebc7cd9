"""`fsdp_config`, with the keys of Composer's FSDP that upstream's users write."""

from typing import Any, Literal

from pydantic import field_validator, model_validator

from flexbert.config.section import Section

DType = Literal["fp32", "float32", "bf16", "bfloat16", "amp_bf16", "fp16", "float16", "half", "amp_fp16", "amp"]
# One checkpoint file, which any number of ranks can resume, needs the first three.
_REQUIRED = {
    "state_dict_type": "full",
    "use_orig_params": True,
    "load_monolith_rank0_only": False,
    "cpu_offload": False,
}


class FSDPOptions(Section):
    no_effect = frozenset({
        *_REQUIRED, "activation_checkpointing_reentrant", "auto_wrap", "backward_prefetch", "backward_prefetch_limit",
        "forward_prefetch", "forward_prefetch_limit", "ignored_modules", "keep_low_precision_grads",
        "limit_all_gathers", "load_planner", "process_group", "save_planner", "sharded_ckpt_prefix_dir",
        "sync_module_states", "te_checkpoint_wrapper", "te_shard_fp8_weight", "verbose",
    })  # fmt: skip

    sharding_strategy: Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2", "NO_SHARD"] = (
        "FULL_SHARD"
    )
    """`SHARD_GRAD_OP` and `_HYBRID_SHARD_ZERO2` keep a block's weights whole between its two passes."""
    data_parallel_shard_degree: int = -1
    """The ranks that share one copy of the model; -1 for all that the replicas leave."""
    data_parallel_replicate_degree: int | None = None
    """The copies of the model."""
    mixed_precision: Literal["DEFAULT", "PURE", "FULL"] | dict[str, DType | None] = "DEFAULT"
    """Blocks' weights travel in `precision`; with `PURE` their gradients too, and with `FULL` neither."""
    activation_checkpointing: bool = False
    """The same as `model.gradient_checkpointing`."""
    activation_cpu_offload: bool = False
    """Keep what the backward pass needs in the host's memory."""

    @field_validator("sharding_strategy", "mixed_precision", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _check_required(cls, values: Any) -> Any:
        for key, needed in _REQUIRED.items():
            if isinstance(values, dict) and values.get(key, needed) != needed:
                raise ValueError(f"{key} must be {str(needed).lower()}. Remove the key.")
        return values
