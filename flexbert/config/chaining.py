"""Chain one stage of a recipe to the stage before, by the keys that a user would otherwise write by hand."""

from typing import Any

from flexbert.config.optimization import OptimizerConfig
from flexbert.config.run import RunConfig
from flexbert.errors import UserError

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers")
_LANGUAGE_MODELS = ("masked_lm", "causal_lm")  # their weights have the same names and shapes


def starting_from(previous: RunConfig, config: RunConfig, earlier: list[RunConfig], own_keys: set[str]) -> RunConfig:
    """Return the config of a run that starts from the end of the previous stage, and goes on in its data.

    Args:
        previous: The previous stage's config.
        config: This stage's.
        earlier: The earlier stages' configs as they were written. A starting point that this stage shares with one is
            only inherited, and says nothing about this stage.
        own_keys: The top-level keys that this stage sets itself.
    """
    end, growth, pretrained = previous.save_folder, config.init_from_checkpoint, config.model.pretrained_source
    has_own_growth = _growth(config) not in map(_growth, earlier)
    has_own_source = pretrained not in (None, *(each.model.pretrained_source for each in earlier))
    if _copied_layers(config) not in (False, *map(_copied_layers, earlier)):
        raise UserError("A stage starts from the one before, not from teacher.copy_layers. Begin a new recipe with it.")

    from_the_end = config.model.replace(pretrained_checkpoint=end)
    if "name" not in config.model.model_fields_set and previous.model.name == "hf_bert":
        from_the_end = from_the_end.replace(name="hf_bert", pretrained_model_name=previous.model.pretrained_model_name)
    config = config.replace(
        load_path=None,
        init_from_checkpoint=None,
        continue_data_from=None,
        load_weights_only=config.load_weights_only and "load_weights_only" in own_keys,
        reset_data=config.reset_data if "reset_data" in own_keys else None,
    )
    data_from = None if config.reset_data else end

    if growth and has_own_growth:
        growth = growth.replace(checkpoint_load_path=end, checkpoint_run_name=None)
        return config.replace(init_from_checkpoint=growth, continue_data_from=data_from)
    if not _learn_alike(previous, config) or has_own_source:
        return config.replace(model=from_the_end, continue_data_from=data_from)
    stands_alone = config.model.options and (config.model.tokenizer_name or config.model.pretrained_model_name)
    inherits_model = pretrained or previous.model.pretrained_source or not stands_alone
    return config.replace(
        model=from_the_end if inherits_model else config.model,
        load_path=end,
        reset_time=True,
        restart_override=True,
        load_weights_only=config.load_weights_only or _optimizer_layout(previous) != _optimizer_layout(config),
    )


def _growth(config: RunConfig) -> tuple[Any, ...]:
    """Return what a run grows its model from, and to which sizes."""
    return config.init_from_checkpoint, *map(config.model.options.get, _SIZES)


def _copied_layers(config: RunConfig) -> Any:
    """Return `objective.teacher.copy_layers`, or False if the run has no teacher."""
    teacher = config.objective and config.objective.arguments().get("teacher")
    return teacher.get("copy_layers", False) if isinstance(teacher, dict) else False


def _learn_alike(first: RunConfig, second: RunConfig) -> bool:
    """Return whether two runs train the same head on a corpus, so that one can load the other's whole checkpoint."""
    names = {config.objective.name if config.objective else "masked_lm" for config in (first, second)}
    return not (first.task or second.task) and (len(names) == 1 or names <= set(_LANGUAGE_MODELS))


def _optimizer_layout(config: RunConfig) -> Any:
    """Return the settings that two runs must share for one to take over the other's optimizer state."""
    optimizer = config.optimizer
    if not isinstance(optimizer, OptimizerConfig):  # a plug-in's keys may mean anything
        return {key: value for key, value in optimizer.to_dict().items() if key != "lr"}
    frozen = [rule.to_dict() for rule in optimizer.freeze]
    return optimizer.name, optimizer.filter_bias_norm_wd, list(optimizer.groups), optimizer.layer_decay == 1, frozen
