"""The pretrained model and the tokenizer that a config names."""

from pathlib import Path

from flexbert.checkpoint.format import Checkpoint, open_checkpoint, whole_checkpoints
from flexbert.checkpoint.start import should_resume
from flexbert.config.run import RunConfig
from flexbert.convert.read import from_checkpoint, read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.tokenizer import Tokenizer, load_tokenizer, settle_special_tokens, tokenizer_from
from flexbert.system.progress import phase


def find_tokenizer(config: RunConfig, pretrained: StoredModel | None = None) -> Tokenizer:
    name = config.model.tokenizer_name
    pretrained = None if name else pretrained or open_pretrained(config)
    with phase("Loading the tokenizer"):
        if pretrained and pretrained.tokenizer_files:
            files: dict[str, str] | None = pretrained.tokenizer_files
        else:
            name = name or config.model.pretrained_name
            files = None if Path(name).expanduser().is_dir() else _stored_tokenizer(config)
        tokenizer = tokenizer_from(files) if files else load_tokenizer(str(name))
    settle_special_tokens(tokenizer, config.stated_token_ids)
    return tokenizer


def open_pretrained(config: RunConfig) -> StoredModel | None:
    """In fine-tuning it also settles `model.name`, so that one config serves any encoder."""
    section = config.model
    if config.task and section.use_pretrained:
        section.pretrained_checkpoint = section.pretrained_checkpoint or section.pretrained_name
    stored = _read_pretrained(config, section.pretrained_source) if section.pretrained_source else None
    if config.task and stored and (stored.hf_config or (stored.config and section.name == "hf_bert")):
        section.name = "hf_bert" if stored.hf_config else "flex_bert"
    return stored


def _read_pretrained(config: RunConfig, source: str) -> StoredModel:
    """A run that resumes has all it needs in its own checkpoint, so the original may be gone by then."""
    if newest := own_checkpoint(config):
        stored = from_checkpoint(newest)
        if stored.config and config.algorithms.rope_schedule:  # the stored base is the scheduled one
            stored.config.rotary_emb_base = config.algorithms.rope_schedule.min_rope_theta
        return stored
    with phase(f"Opening {source}"):
        stored = read_model(source)
    if stored.config:
        stored.config = stored.config.for_any_machine()
    return stored


def _stored_tokenizer(config: RunConfig) -> dict[str, str] | None:
    """A checkpoint's copy of the tokenizer that the config names, so that a restart does not depend on the hub."""
    checkpoint = own_checkpoint(config)
    if not checkpoint and config.load_path and (path := Path(config.load_path).expanduser()).exists():
        checkpoint = open_checkpoint(path)
    stored = checkpoint.flexbert_state if checkpoint else {}
    keys = ("tokenizer_name", "pretrained_model_name")
    is_the_same = stored and all(stored["config"]["model"].get(key) == getattr(config.model, key) for key in keys)
    return stored["tokenizer"] if is_the_same else None


def own_checkpoint(config: RunConfig) -> Checkpoint | None:
    """The one that this job will resume from, if it is a restart."""
    if not (config.run_folder and should_resume(config)):
        return None
    newest = next(whole_checkpoints(config.run_folder, verify=False), None)
    return newest if newest and newest.step else None
