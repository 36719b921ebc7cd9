"""Keeping secrets out of what is stored or shown: checkpoints, logs, trackers and error messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"
_MIN_LENGTH = 8  # a shorter value could be part of any word, so it is hidden only under its own key
_REPORTING_KEYS = ("loggers", "callbacks")

_SECRET_VARIABLE = re.compile(r"(^|_)((API)?KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|AUTH|WEBHOOK)($|_)", re.I)
_SECRET_KEY = re.compile(
    r"(^|[-_])(token|(api|access|account|private|secret)[-_]?key|secret|password|passwd|authorization|webhook(_url)?)$",
    re.I,
)
_TOKENIZER_KEY = re.compile(r"(bos|cls|end|eos|mask|pad|sep|special|start|unk)_token$")
_URL_LOGIN = re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)|(https?://)[^/\s:@]+(?=@)")
_URL_QUERY = re.compile(r"([?&][\w-]*(?:token|key|secret|password|pwd|credential|signature|sig)=)[^&\s'\"]+", re.I)

_from_config: dict[str, str] = {}  # each secret that the config holds, and what is shown in its place


def redact(value: Any) -> Any:
    """Return a copy of a text, or of nested dicts and lists, without its secrets.

    A secret is a login or a signature in a URL, the value of a key such as `api_key`, or the value of an environment
    variable with a name such as `HF_TOKEN`. The last is shown as `${oc.env:HF_TOKEN}`, and the others as `***`.
    `remember_secrets` adds those of a config.
    """
    return _redact(value, "", _from_config | _secrets_in_environment())


def remember_secrets(written: Any, resolved: Mapping[str, Any]) -> None:
    """Note the secrets of the config that was just loaded, so that `redact` finds them anywhere.

    Whatever the environment gives only to loggers and callbacks counts as a secret. What it gives to training, such
    as a path or a learning rate, is part of the run's record.

    Args:
        written: The config's values, with `${oc.env:NAME}` still to be filled in.
        resolved: Its top-level keys, filled in, without those that are only variables.
    """
    _from_config.clear()
    for key, text in _texts_in([resolved, written]):  # only `written` has the variables, such as a top-level api_key
        if _is_secret_key(key) and len(text) >= _MIN_LENGTH and not text.startswith("${"):
            _from_config[text] = HIDDEN

    reporting = [text for _, text in _texts_in([resolved.get(key) for key in _REPORTING_KEYS])]
    training = [text for _, text in _texts_in({key: resolved[key] for key in resolved if key not in _REPORTING_KEYS})]
    for name in re.findall(r"oc\.env:\s*(\w+)", str(written)):
        value = os.environ.get(name, "")
        is_private = any(value in text for text in reporting) and not any(value in text for text in training)
        if value in _from_config or (is_private and len(value) >= _MIN_LENGTH and not os.path.exists(value)):
            _from_config[value] = f"${{oc.env:{name}}}"


def _redact(value: Any, key: str, secrets: dict[str, str]) -> Any:
    """Return `value`, the content of `key`, with each secret replaced by its placeholder in `secrets` or by `***`."""
    if isinstance(value, Mapping):
        return {name: _redact(each, str(name), secrets) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_redact(each, key, secrets) for each in value)
    if not isinstance(value, str) or re.fullmatch(r"\$\{oc\.env:\w+\}", value):
        return value
    if value and _is_secret_key(key):
        return secrets.get(value, HIDDEN)
    for secret in sorted(secrets, key=len, reverse=True):
        value = value.replace(secret, secrets[secret])
    value = _URL_LOGIN.sub(lambda match: (match[1] or match[2]) + HIDDEN, value)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", value)


def _is_secret_key(key: str) -> bool:
    return bool(_SECRET_KEY.search(key)) and not _TOKENIZER_KEY.search(key)


def _secrets_in_environment() -> dict[str, str]:
    """Map the value of each environment variable with a secret-like name to its `${oc.env:NAME}` placeholder."""
    return {
        value: f"${{oc.env:{name}}}"
        for name, value in os.environ.items()
        if len(value) >= _MIN_LENGTH and _SECRET_VARIABLE.search(name) and not os.path.exists(value)
    }


def _texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in nested dicts and lists, with the key that holds it."""
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _texts_in(each, str(name))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts_in(each, key)
    elif isinstance(value, str):
        yield key, value
