"""The pretrained model and the tokenizer that a config names."""

from flexbert.checkpoint.format import whole_checkpoints
from flexbert.checkpoint.start import should_resume
from flexbert.config.run import RunConfig
from flexbert.convert.read import from_checkpoint, read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_from
from flexbert.progress import phase


def find_tokenizer(config: RunConfig, pretrained: StoredModel | None = None) -> Tokenizer:
    name = config.model.tokenizer_name
    pretrained = None if name else pretrained or open_pretrained(config)
    with phase("Loading the tokenizer"):
        if pretrained and pretrained.tokenizer_files:
            return tokenizer_from(pretrained.tokenizer_files)
        return load_tokenizer(name or config.model.pretrained_name)


def open_pretrained(config: RunConfig) -> StoredModel | None:
    """A run that resumes has all it needs in its own checkpoint, so the original may be gone by then."""
    if not (source := config.model.pretrained_source):
        return None
    resumed = config.run_folder if should_resume(config) else None
    if resumed and (newest := next(whole_checkpoints(resumed, verify=False), None)):
        stored = from_checkpoint(newest)
        if stored.config and config.algorithms.rope_schedule:  # the stored base is the scheduled one
            stored.config.rotary_emb_base = config.algorithms.rope_schedule.min_rope_theta
        return stored
    with phase(f"Opening {source}"):
        stored = read_model(source)
    if stored.config:
        stored.config = stored.config.for_any_machine()
    return stored
