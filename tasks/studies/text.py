"""Real text for the tasks that measure quality: a public corpus, downloaded once, or the user's file."""

import hashlib
import os
import shutil
import urllib.request
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from filelock import FileLock

from orchestrator import Trial
from orchestrator.params import When

# `python-docs` is the language reference that comes with Python: English prose that needs no download.
Corpus = Annotated[Literal["wikitext-103", "tiny-shakespeare", "python-docs"], When(text_file=None)]

_WIKITEXT_ROWS = 20_000  # of 1.8 million; the studies draw on the first thousand paragraphs
_SILENCE_S = 60
_LOCK_S = 3600


class Download(NamedTuple):
    url: str
    sha256: str


DOWNLOADS = {
    "wikitext-103": Download(
        "{hub}/datasets/Salesforce/wikitext/resolve/b08601e04326c79dfdd32d625aee71d232d685c3"
        "/wikitext-103-raw-v1/train-00000-of-00002.parquet",
        "74da360f23826045b3e6ac6375411fdb15f003030aa74f2596ed08b857cb9212",
    ),
    "tiny-shakespeare": Download(
        "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
        "/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
}


def read_text(corpus: str, text_file: Path | None) -> tuple[bytes, str]:
    """The file's bytes if there is a file, or else the corpus's, and their SHA-256."""
    if text_file is not None:
        data = text_file.read_bytes()
    elif corpus == "python-docs":
        from pydoc_data.topics import topics

        data = "\n\n".join(topics[name] for name in sorted(topics)).encode()
    elif corpus == "wikitext-103":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(_fetch(corpus)) as file:
            rows = next(file.iter_batches(_WIKITEXT_ROWS, columns=["text"]))["text"].to_pylist()
        data = "\n\n".join(row.strip() for row in rows if row.strip()).encode()
    else:
        data = _fetch(corpus).read_bytes()
    return data, hashlib.sha256(data).hexdigest()


def _fetch(corpus: str) -> Path:
    """Trials that start together share one download, and only a whole, verified file gets the final name."""
    source = DOWNLOADS[corpus]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vramsweep", "corpora")
    path = folder / f"{corpus}-{source.sha256[:12]}"
    if path.exists():
        return path
    url = source.url.format(hub=os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/"))
    remedy = f"copy {url} to {path}, or set text_file=FILE or corpus=python-docs"
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise OSError(f"{corpus} is not cached and HF_HUB_OFFLINE is set; {remedy}")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), timeout=_LOCK_S):
        if path.exists():
            return path
        partial = path.with_suffix(".part")
        try:
            with urllib.request.urlopen(url, timeout=_SILENCE_S) as response, partial.open("w+b") as file:
                shutil.copyfileobj(response, file)
                file.seek(0)
                if hashlib.file_digest(file, "sha256").hexdigest() != source.sha256:
                    raise OSError("what arrived has the wrong checksum")
            return partial.replace(path)
        except OSError as error:
            raise OSError(f"{corpus} could not be downloaded ({error}); {remedy}") from error
        finally:
            partial.unlink(missing_ok=True)


def load_tokenizer(trial: Trial, model: str, weights: str | None, trust_remote_code: bool) -> Any:
    """The model's own tokenizer. A model with random weights may have none, and then each byte is a token."""
    import transformers

    if weights == "pretrained" or any(Path(model).glob("tokenizer*")):
        return transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    trial.warn("there is no tokenizer, so each byte is a token: the text takes more tokens than it really would")
    return transformers.ByT5Tokenizer(extra_ids=0)
