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
    """`SHARD_GRAD_OP` and `_HYBRID_SHARD_ZERO2` keep a block's weights gathered until its backward pass."""
    data_parallel_shard_degree: int = -1
    """The number of ranks that share one copy of the model; -1 divides all ranks among the replicas."""
    data_parallel_replicate_degree: int | None = None
    """The number of copies of the model; one by default."""
    mixed_precision: Literal["DEFAULT", "PURE", "FULL"] | dict[str, DType | None] = "DEFAULT"
    """`DEFAULT` gathers weights in `precision`. `PURE` also reduces gradients in it. `FULL` does both in fp32."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, as `model.gradient_checkpointing` does."""
    activation_cpu_offload: bool = False
    """Keep the activations that the backward pass needs in CPU memory."""

    def shards(self, ranks: int) -> int:
        """Return the number of ranks that share one copy of the model, in a job with this many."""
        if self.sharding_strategy == "NO_SHARD" or ranks == 1:
            return 1
        if self.data_parallel_shard_degree > 0:
            return self.data_parallel_shard_degree
        return max(1, ranks // abs(self.data_parallel_replicate_degree or 1))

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
