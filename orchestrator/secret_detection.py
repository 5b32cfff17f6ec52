"""Recognises secrets by the name that holds them, or by their format."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Literal

MIN_SECRET_LENGTH = 6  # redacting a value such as "1" would corrupt every log
_USER_PATTERN = r"[^/\s:@]{0,200}"
_PASSWORD_PATTERN = r"""[^/\s@]{1,2000}(?:@[^/\s@"',]{1,200}){0,8}"""
SECRET_FORMATS = (
    r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{32,}|\bgh[pousr]_[A-Za-z0-9]{30,}|\bgithub_pat_\w{30,}|\bAKIA[0-9A-Z]{16}\b"
    r"|\bglpat-[\w-]{20,}|\bxox[abprs]-[\w-]{20,}|\bwandb_v1_\w{30,}|(?<=\bBearer )[\w.~+/=-]{16,}"
    rf"|(?<=://){_USER_PATTERN}:{_PASSWORD_PATTERN}(?=@)"
)
_URL_PASSWORD = re.compile(rf"://{_USER_PATTERN}:({_PASSWORD_PATTERN})@")

_NAME_SUFFIX = r"(_(id|base|b64|base64|json|string|value|prod|dev|test|old|new|read|write)|_?\d+)*$"
_AMBIGUOUS_NOUN = "token|key|pass|pat|pwd|pw|auth"
_CREDENTIAL_QUALIFIER = (
    "api|access|private|secret|auth|bearer|refresh|session|signing|encryption|license|account|client|app|bot|admin|root"
    "|user|db|database|pg|postgres|mysql|redis|smtp|ssh|hf|hub|huggingface|wandb|kaggle|comet|neptune|mlflow|github|gh"
    "|gitlab|slack|openai|anthropic|aws|azure"
)
# Special tokens of a vocabulary, keys of a mapping, and passes of an algorithm.
_OTHER_QUALIFIER = (
    "eos|bos|eot|eod|pad|padding|unk|sep|cls|mask|stop|start|end|special|image|video|audio|placeholder|initializer"
    "|instance|class|trigger|prefix|suffix|max|min|num|per|first|second|last|next|sort|cache|text|label|input|output"
    "|target|prompt|response|metric|model|dataset|data|column|group|primary|partition|public|forward|backward|single"
)
_CREDENTIAL_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|(^|_)authorization"
    rf"|(^|_)({_CREDENTIAL_QUALIFIER})_?({_AMBIGUOUS_NOUN})|apikey){_NAME_SUFFIX}"
)
_AMBIGUOUS_NAME = re.compile(rf"(_({_AMBIGUOUS_NOUN})|^(token|key|pass|pat|auth)){_NAME_SUFFIX}")
_OTHER_NAME = re.compile(rf"disable|(^|_)({_OTHER_QUALIFIER})_({_AMBIGUOUS_NOUN}){_NAME_SUFFIX}")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|-?\d+", re.DOTALL)
_IDENTIFIER = re.compile(r"(?:[A-Za-z][a-z]{0,15}+\d{0,2}+(?:[_./ ]\d{0,2}+|$))+")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<dashes>--?)?(?P<name>[A-Za-z][\w.-]*+)(?:=|\\?["']:\s*|(?(dashes)\s+(?!--)|(?!)))"""
    r"""(?=(?:"(?P<double>(?:[^"\\]|\\.)*+)"|'(?P<single>[^']*+)')(?![^\s,}\]])|(?P<bare>(?:\\.|\S){1,8192}+))""",
    re.DOTALL,
)


@cache
def _classify_name(name: str) -> Literal["credential", "ambiguous", "other"]:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    if _OTHER_NAME.search(snake_case):
        return "other"
    if _CREDENTIAL_NAME.search(snake_case):
        return "credential"
    return "ambiguous" if _AMBIGUOUS_NAME.search(snake_case) else "other"


def is_secret_variable(name: str) -> bool:
    """Whether an environment variable is named like a secret."""
    return _classify_name(name) != "other"


def is_secret_argument(name: str, value: str) -> bool:
    """Whether a parameter or an option holds a secret. For a name such as `foo_key`, the value decides."""
    kind = _classify_name(name)
    if kind == "other" or len(value) < MIN_SECRET_LENGTH:
        return False
    if kind == "credential":
        return True
    return not _SPECIAL_TOKEN.fullmatch(value) and (name == "token" or not _IDENTIFIER.fullmatch(value))


def has_secret_format(text: str) -> bool:
    return bool(re.search(SECRET_FORMATS, text))


def find_url_passwords(text: str) -> list[str]:
    return _URL_PASSWORD.findall(text)


def select_secret_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if is_secret_variable(name)}


def find_assignments(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each `--name value`, `name=value` and `"name": "value"` in `text`."""
    for match in _ASSIGNMENT.finditer(text):
        if bare := match["bare"]:
            # The value may end at a separator, as in a query string, or contain one.
            for value in dict.fromkeys((bare, re.split(r"[&;,]", bare)[0])):
                yield match["name"], value.rstrip("\"'")
        else:
            yield match["name"], match["double"] or match["single"] or ""
