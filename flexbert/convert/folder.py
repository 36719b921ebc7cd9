"""Reading a model folder as transformers, its Trainer, sentence-transformers or peft saved it."""

import json
import logging
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from flexbert.checkpoint.format import load_plain_values
from flexbert.convert import huggingface, remote_code
from flexbert.convert.baseline import is_baseline, load_with_transformers, quiet_transformers
from flexbert.convert.stored import CONFIG_DIFFERS, StoredModel, check_weights, load_saved_weights, same_values
from flexbert.data.identity import PROBE_TEXT
from flexbert.data.tokenizer import (
    Tokenizer,
    fast_backend,
    has_tokenizer,
    load_tokenizer,
    lowercase_inputs,
    portable_files,
)
from flexbert.errors import UserError, import_extra
from flexbert.kernels.packing import Packing
from flexbert.kernels.select import Kernels, Selection
from flexbert.model.encoder import FlexBertModel
from flexbert.system.hub import from_the_hub

log = logging.getLogger(__name__)

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OTHER_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".onnx", ".h5", ".msgpack", ".gguf", ".ckpt", ".pth")
_TOLERANCE = 1e-3  # of the norm of the last hidden state
_ADAPTER_CLASSES = {  # peft's task types
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
}


def is_model_folder(path: Path) -> bool:
    """Return whether `read_folder` finds a model in `path`."""
    names = ("config.json", "adapter_config.json", "modules.json")
    return any((path / name).is_file() for name in names) or bool(_trainer_checkpoints(path))


def read_folder(root: Path, origin: str) -> StoredModel:
    """Read a model folder with its tokenizer. A ModernBERT's hidden states are checked against transformers'.

    Args:
        root: A model's folder, an adapter's, a sentence-transformers model's, or a Trainer's `output_dir`.
        origin: What messages call the model.
    """
    outer = _saved_model_in(root)
    folder, module_files = split_sentence_model(outer)
    tokenizer_folders = [folder, root]
    if (folder / "adapter_config.json").is_file():
        config, weights, base = _merge_adapter(folder, origin)
        tokenizer_folders.append(base)
    else:
        config = _read_config(folder, origin)
        weights = read_weights(folder, origin, config.get("transformers_weights"))

    stored = StoredModel(origin, weights, module_files=module_files)
    stored.task, stored.labels = huggingface.task_of(config, weights)
    stored.task_inputs = dict(config.get(huggingface.TASK_INPUTS, {}))
    stored.precision = stored.task_inputs.pop("precision", stored.precision)
    if is_baseline(config):
        stored.hf_config = config
    else:
        family = remote_code if remote_code.is_ours(config) else huggingface
        stored.config = family.config_from(config, origin)
        stored.weights = huggingface.weights_from(weights, stored.config)
        _untie_different_tables(stored)

    tokenizer = next((load_tokenizer(str(each)) for each in tokenizer_folders if has_tokenizer(each)), None)
    if tokenizer is not None:
        if json.loads(module_files.get("sentence_bert_config.json", "{}")).get("do_lower_case"):
            lowercase_inputs(tokenizer)
        stored.tokenizer_files = portable_files(tokenizer)
    if stored.config and not remote_code.is_ours(config):
        _compare_with_transformers(stored, config, weights, tokenizer)
    return stored


def read_json(path: Path, kind: type = dict) -> Any:
    """Return the content of a model's JSON file, which must be of the type `kind`."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy or download the model again.") from None
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    if not isinstance(content, kind):
        raise UserError(f"{path} is damaged: it holds a {type(content).__name__}. Copy or download it again.")
    return content


def read_weights(folder: Path, origin: str, stated_file: str | None = None) -> dict[str, Tensor]:
    """Return the weights that transformers would load. Other files, such as model.fp16.safetensors, are ignored.

    Args:
        folder: Where the files are.
        origin: What messages call the model.
        stated_file: The file that config.json names in place of the usual ones.
    """
    for name in [stated_file.removesuffix(".index.json")] if stated_file else _WEIGHT_FILES:
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            return _read_weight_file(folder / name)
        if index.exists():
            shards = sorted({folder / shard for shard in read_json(index).get("weight_map", {}).values()})
            for shard in shards:
                if not shard.exists():
                    raise UserError(f"{shard} is missing, and {index.name} lists it. Copy or download it again.")
            return {key: tensor for shard in shards for key, tensor in _read_weight_file(shard).items()}
    others = sorted(path.name for path in folder.iterdir() if path.suffix in _OTHER_WEIGHT_SUFFIXES)
    found = f", only {', '.join(others[:3])}" if others else ""
    raise UserError(
        f"{origin} has neither model.safetensors nor pytorch_model.bin{found}. "
        "Name a folder that transformers' save_pretrained wrote."
    )


def download(name: str, revision: str | None = None) -> Path:
    """Return the cached folder of a model on the hub, with one copy of its weights."""
    from huggingface_hub import snapshot_download

    small_files = ["*.json", "vocab.txt", "merges.txt", "*.model", "adapter_model.*", "[0-9]_*/*"]
    try:
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            fetch = partial(snapshot_download, revision=revision, allow_patterns=[*small_files, weights])
            folder = Path(from_the_hub(weights, name, fetch))
            if any(folder.glob(weights)):
                break
        return folder
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} is neither a path here nor a model that the hub serves ({str(error).splitlines()[0]})"
        ) from None


def _read_weight_file(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a .safetensors or .bin file. Raise an error if it is damaged or an LFS pointer."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    try:
        weights = load_plain_values(path, verify=True) if path.suffix == ".bin" else load_saved_weights(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    if not (isinstance(weights, dict) and all(map(torch.is_tensor, weights.values()))):
        raise UserError(f"{path} holds more than weights. Save the model with transformers' save_pretrained.")
    return weights


def _read_config(folder: Path, origin: str) -> dict[str, Any]:
    """Return config.json. Raise an error for a quantized model, or one with custom code other than ours."""
    config = read_json(folder / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise UserError(f"The config.json of {origin} has no model_type. Name a folder that transformers wrote.")
    if config.get("quantization_config"):
        raise UserError(f"{origin} is quantized: its config.json has a quantization_config. Name the original model.")
    if remote_code.is_ours(config):
        return config
    if config.get("auto_map"):
        raise UserError(
            f"{origin} has its own code, which flexbert does not run: the auto_map of its config.json names "
            f"{', '.join(map(str, config['auto_map'].values()))}. If that code computes the same as transformers' "
            f"{config['model_type']}, delete auto_map in a copy of the folder."
        )
    for name in config.get("architectures") or []:
        if not huggingface.is_standard_class(name):
            raise UserError(
                f"{origin} was saved from the custom class {name}, which transformers does not have. If it computes "
                "the same as a class of transformers, name that one under `architectures` in a copy of config.json."
            )
    return config


def _trainer_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoint-N folders of a Trainer's `output_dir`, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name.split("-")[1]))


def _has_weights(folder: Path) -> bool:
    return any((folder / f"{name}{index}").exists() for name in _WEIGHT_FILES for index in ("", ".index.json"))


def _saved_model_in(root: Path) -> Path:
    """Return `root` if it holds a model. Otherwise return a Trainer's best checkpoint in it, or else its newest."""
    checkpoints = _trainer_checkpoints(root)
    has_model = _has_weights(root) or any((root / name).exists() for name in ("adapter_config.json", "modules.json"))
    if has_model or not checkpoints:
        return root
    state = checkpoints[-1] / "trainer_state.json"
    best = read_json(state).get("best_model_checkpoint") if state.exists() else None
    is_kept = best and root / Path(best).name in checkpoints
    chosen = root / Path(best).name if best and is_kept else checkpoints[-1]
    log.info(f"Opening {chosen}, the {'best' if is_kept else 'newest'} checkpoint in {root}.")
    return chosen


def split_sentence_model(root: Path) -> tuple[Path, dict[str, bytes]]:
    """Return the transformer's folder, and the other files of a sentence-transformers model, by their paths.

    Those files are for a folder that has the transformer at its top, as an export does.
    """
    if not (root / "modules.json").is_file():
        return root, {}
    modules = read_json(root / "modules.json", list)
    paths = [root / module.get("path", "") for module in modules]
    if any(Path(module.get("path", "")).is_absolute() or ".." in module.get("path", "") for module in modules):
        raise UserError(f"{root / 'modules.json'} lists a module outside its folder. Save the model again.")
    if not paths or not any((paths[0] / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise UserError(f"The first module in {root / 'modules.json'} is not a transformer. Name an encoder's folder.")
    files = {"modules.json": json.dumps([modules[0] | {"path": ""}, *modules[1:]], indent=1).encode()}
    for path in (root / "config_sentence_transformers.json", paths[0] / "sentence_bert_config.json"):
        if path.is_file():
            read_json(path)
            files[path.name] = path.read_bytes()
    for module in set(paths[1:]) - {root}:
        files |= {str(path.relative_to(root)): path.read_bytes() for path in module.rglob("*") if path.is_file()}
    return paths[0], files


def _merge_adapter(folder: Path, origin: str) -> tuple[dict[str, Any], dict[str, Tensor], Path]:
    """Merge a peft adapter into its base model. Return the config, the weights, and the base model's folder."""
    adapter = read_json(folder / "adapter_config.json")
    name = adapter.get("base_model_name_or_path") or ""
    try:
        peft = import_extra("peft", "peft")
        if not any(folder.glob("adapter_model.*")):
            raise UserError("It has no adapter_model.safetensors. Copy or download it again.")
        if not (name or _has_weights(folder)):
            raise UserError("Set base_model_name_or_path in its adapter_config.json.")
        base = folder if _has_weights(folder) else Path(name)
        base, _ = split_sentence_model(base if base.is_dir() else download(name, adapter.get("revision")))
        with torch.random.fork_rng([]), quiet_transformers(), warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # peft would go on with new weights
            model = _base_model_of(adapter, folder, base, peft.load_peft_weights(str(folder), "cpu"))
            merged = peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu").merge_and_unload()
    except Exception as error:  # peft has no exception of its own
        raise UserError(f"{origin} is a peft adapter that cannot be merged into its base, {name!r}. {error}") from None
    log.info(f"Merged the adapter {origin} into {name}.")
    config = json.loads(merged.config.to_json_string(use_diff=False))
    return config | {"architectures": [type(merged).__name__]}, merged.state_dict(), base


def _base_model_of(adapter: dict[str, Any], folder: Path, base: Path, saved: dict[str, Tensor]) -> Any:
    """Return the transformers model that an adapter was trained on. `saved` holds the adapter's weights."""
    import transformers

    weights = read_weights(base, str(base))
    config = _read_config(folder if (folder / "config.json").exists() else base, str(base))  # which names the labels
    config = transformers.AutoConfig.for_model(**config)
    saved = {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
    for name in saved.keys() & {"classifier.weight", "classifier.out_proj.weight"}:
        if adapter.get("task_type") != "QUESTION_ANS" and len(saved[name]) != config.num_labels:
            config.num_labels = len(saved[name])

    stated = (adapter.get("auto_mapping") or {}).get("base_model_class") or (config.architectures or ["AutoModel"])[0]
    model_class = getattr(transformers, _ADAPTER_CLASSES.get(adapter.get("task_type") or "", stated))
    if hasattr(model_class, "from_config"):
        model_class = model_class._model_mapping[type(config)]
    model, missing = load_with_transformers(model_class, config, {n: x for n, x in weights.items() if n not in saved})
    for name in missing:
        if name not in saved and not name.startswith("pooler."):
            raise UserError(f"Neither of the two has {name}. Train it with that module in modules_to_save.")
    return model


def _untie_different_tables(stored: StoredModel) -> None:
    """Turn off `tie_word_embeddings` if the stored decoder and embeddings differ, as transformers 5 does."""
    embeddings, decoder = map(stored.weights.get, ("bert.embeddings.tok_embeddings.weight", "decoder.weight"))
    if embeddings is None or decoder is None:
        return
    if stored.architecture.tie_word_embeddings and not same_values(embeddings, decoder):
        log.info(f"{stored.origin} sets tie_word_embeddings, but holds two different tables. They stay untied.")
        stored.config = stored.architecture.model_copy(update={"tie_word_embeddings": False})


@torch.no_grad()
def _compare_with_transformers(
    stored: StoredModel, config: dict[str, Any], weights: dict[str, Tensor], tokenizer: Tokenizer | None
) -> None:
    """Raise an error unless our encoder gives transformers' hidden states on a text longer than the window."""
    import transformers

    ours = stored.architecture
    if config["model_type"] not in transformers.CONFIG_MAPPING:  # the decoder, before transformers 4.54
        return
    encoder_weights = {
        name.removeprefix("bert."): tensor.float()
        for name, tensor in stored.weights.items()
        if name.startswith("bert.")
    }
    with torch.device("meta"):
        encoder = FlexBertModel(ours).eval()
    check_weights(encoder, encoder_weights, stored.origin, CONFIG_DIFFERS)
    encoder.load_state_dict(encoder_weights, assign=True)
    cpu = torch.device("cpu")
    encoder.use_kernels(
        Kernels(torch.float32, **Selection(ours, cpu, torch.float32).chosen, names={}), cpu
    )  # plain PyTorch

    their_config = huggingface.transformers_config(config, stored.origin)
    their_config.reference_compile = False
    model_class = transformers.MODEL_MAPPING[type(their_config)]
    with torch.random.fork_rng([]):
        theirs, missing = load_with_transformers(model_class, their_config, weights, attn_implementation="eager")
    if missing:
        raise UserError(f"transformers finds no {missing[0]} in {stored.origin}. Save it with save_pretrained.")

    length = min(max(ours.sliding_window // 2, 16) + 16, ours.max_position_embeddings, 512)
    ids = list(range(length)) if tokenizer is None else fast_backend(tokenizer).encode(PROBE_TEXT * 16).ids
    input_ids = torch.tensor(ids[:length]) % ours.vocab_size
    found = encoder(input_ids, Packing.of_lengths(torch.tensor([len(input_ids)])))
    expected = theirs(input_ids[None], torch.ones_like(input_ids)[None]).last_hidden_state[0]
    error = ((found - expected).norm() / expected.norm()).item()
    if error > _TOLERANCE:
        unread = ", ".join(huggingface.unread_keys(config)) or "none"
        raise UserError(
            f"{stored.origin} gives hidden states that differ from transformers' by {error:.2g} of their size. "
            f"These keys of its config.json mean nothing to flexbert: {unread}. Name another model, or report this one."
        )
