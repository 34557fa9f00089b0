"""What counts as a secret, and how it is kept out of all that is printed or stored."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
SECRET_NAME = re.compile(
    r"""(^|_)(
        [as]k | secret(_id)? | credentials? | signature | authorization | cookie | webhook(_url)?
        | (api|access|secret|private|app|auth|job|license|wandb|swanlab|comet|openai)_?key(_?id)?
        | (api|access|auth|bearer|bot|refresh|security|session|user|hf|hub|huggingface|github|openi|wandb)_?token
    )$""",
    re.VERBOSE,
)
PASSWORD_NAME = re.compile(r"(^|_)(password|passwd|passphrase|pwd)$")
LOGIN_NAME = re.compile(r"(^|_)(pass|auth)$")
OTHER_PASS = re.compile(r"(first|second|last|final|one|two|single|multi|ward|low|high|band)_pass$")
WEB_PATH = re.compile(r"(?i)(https?://[^\s/?#]+)/(?!\*\*\*)([^\s?]+)")  # it may be the secret of a webhook
RANDOM_TEXT = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}")
KINDS_OF_TOKEN = ("char", "word", "subword", "byte", "bpe", "unigram", "phone")
NAMED_VALUE = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?(?:=|: |(?<=["']):)["']?)(?![\w.-]+: )([^\s&,;"']+)""")


def is_secret(name: str, value: Any) -> bool:
    """Whether a flag, a variable or a key of this name holds a secret. `pad_token` and `sort_key` do not."""
    name = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if PASSWORD_NAME.search(name):
        return not isinstance(value, bool)
    if isinstance(value, (int, float)):
        return False
    if LOGIN_NAME.search(name) and not OTHER_PASS.search(name):
        return isinstance(value, str)
    if name == "token":
        return value not in KINDS_OF_TOKEN
    looks_like_a_key = name.endswith(("key", "token")) and RANDOM_TEXT.search(str(value))
    return bool(SECRET_NAME.search(name) or looks_like_a_key)


def without_secrets(value: Any) -> Any:
    """A copy of JSON data or of a text, with no secret at any depth. Doing it twice changes nothing more."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item) for name, item in value.items() if not is_secret(name, item)}
    if isinstance(value, (list, tuple)):
        return [without_secrets(item) for item in value]
    if isinstance(value, str):
        return WEB_PATH.sub(_hide_path, _without_keys(value))
    return value


def without_url_keys(text: str) -> str:
    """Hide the two parts of a URL where people put keys: before the @, and after the ?."""
    text = re.sub(r"(\w:/+)([^\s/@:]*:[^\s@]*|(?<=://)[^\s/@]+)@", rf"\1{HIDDEN}@", text)
    return re.sub(r"(\w:/[^\s?]*)\?[^\s=]*=\S*", rf"\1?{HIDDEN}", text)


def safe_error_text(text: str) -> str:
    """A server's or a library's message on one line. It may repeat a key from the environment."""
    for name, value in os.environ.items():
        if len(value) > 3 and name != "PWD" and is_secret(name, value):
            text = text.replace(value, HIDDEN)
    return " ".join(_without_keys(text).split())


def _without_keys(text: str) -> str:
    return NAMED_VALUE.sub(_hide_if_secret, without_url_keys(text))


def _hide_path(found: re.Match[str]) -> str:
    """A digest stays, so that another address is still another setting."""
    return f"{found[1]}/{HIDDEN}{hashlib.sha256(ascii(found[2]).encode()).hexdigest()[:6]}"


def _hide_if_secret(found: re.Match[str]) -> str:
    name, separator, value = found.groups()
    return name + separator + (HIDDEN if is_secret(name, value) else _without_keys(value))
