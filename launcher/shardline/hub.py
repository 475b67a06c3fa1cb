"""The model that a run file names: its download, folder, config and vocabulary size."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardline.config.schema import Run
from shardline.data import snapshots
from shardline.data.cache import digest
from shardline.data.fingerprint import quick_fingerprint, sampled_blocks
from shardline.data.tokenizer import load_tokenizer
from shardline.errors import UserError

MAX_CONFIG_BYTES = 1 << 24
WEIGHT_BLOCKS = 256


def fetch(run: Run) -> None:
    """Downloads what the run names on the hub, and pins each commit in RUN_DIR/pins.json."""
    for key, name, part in _downloads(run):
        snapshots.pin(run, key, name, part)


def is_fetched(run: Run) -> bool:
    return all(snapshots.is_pinned(run, name, part) for _, name, part in _downloads(run))


def _downloads(run: Run) -> Iterator[tuple[str, str, snapshots.Part]]:
    pretrained = run.model.pretrained
    wanted: list[tuple[str, Any, snapshots.Part]] = [
        ("model.pretrained", pretrained, "config"),
        ("model.config", run.model.config, "config"),
        ("tokenizer" if run.tokenizer else "model.pretrained", run.tokenizer or pretrained, "tokenizer"),
        ("model.pretrained", None if run.model.weights else pretrained, "weights"),
    ]
    for key, name, part in wanted:
        if isinstance(name, str) and name != "bytes" and not os.path.isabs(name):
            yield key, name, part


def model_folder(run: Run) -> Path | None:
    """The local folder of `model.pretrained`. If `model.weights` replaces its weights, it may lack them."""
    if not run.model.pretrained:
        return None
    part: snapshots.Part = "config" if run.model.weights else "weights"
    folder = snapshots.locate(run, "model.pretrained", run.model.pretrained, part)
    if not folder.is_dir():
        raise UserError(f"model.pretrained: {folder} is a file. Name the folder that holds config.json.")
    if part == "weights":
        snapshots.check_weights("model.pretrained", run.model.pretrained, folder)
    return folder


def model_config(run: Run) -> dict[str, Any] | None:
    """The transformers config as a mapping, with its vocabulary size filled in. None for a factory."""
    model = run.model
    if isinstance(model.config, dict):
        config = json.loads(json.dumps(model.config))
    elif name := model.pretrained or model.config:
        key = "model.pretrained" if model.pretrained else "model.config"
        config = _read_config(key, snapshots.locate(run, key, name, "config"))
    else:
        return None
    text = _text_part(config)
    size = text.get("vocab_size")
    if size is not None and (type(size) is not int or size < 1):
        raise UserError(f"The model's config has vocab_size {size!r}. Make it a whole number.")
    if size and model.vocab_size and size != model.vocab_size:
        raise UserError(
            f"model.vocab_size is {model.vocab_size}, but the model's config says {size}. Remove one of them."
        )
    tokenizer = load_tokenizer(run) if size is None or isinstance(model.config, dict) else None
    if size is None and (size := model.vocab_size or (tokenizer and tokenizer.vocab_size)):
        text["vocab_size"] = size
    if tokenizer and not model.pretrained:
        text.setdefault("eos_token_id", tokenizer.eos_id)
        text.setdefault("bos_token_id", tokenizer.bos_id)
        # Models freeze the embedding of the pad id, which must not befall a token that really occurs.
        shared = tokenizer.pad_id in (tokenizer.eos_id, tokenizer.bos_id)
        text.setdefault("pad_token_id", None if shared else tokenizer.pad_id)
    return dict(config)


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def _read_config(key: str, path: Path) -> dict[str, Any]:
    if path.is_dir():
        path = path / "config.json"
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError("it is over 16 MiB")
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{key}: cannot read {path} ({error.strerror}). Name a transformers model.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{key}: {path} is not a JSON config ({error}). Correct the file.") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise UserError(f"{key}: {path} has no model_type. Name a transformers config.json.")
    return config


def vocab_size(run: Run) -> int:
    """How many token ids the model has."""
    config, tokenizer = model_config(run), load_tokenizer(run)
    size = run.model.vocab_size or _text_part(config or {}).get("vocab_size")
    if tokenizer and size and tokenizer.needed_size > size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size:,} ids, but the model's vocabulary has only {size:,}. "
            "Use the model's own tokenizer, or raise vocab_size."
        )
    if size := size or (tokenizer and tokenizer.vocab_size):
        return int(size)
    raise UserError("Nothing tells the size of the vocabulary. Set model.vocab_size, or name a tokenizer.")


def base_fingerprint(run: Run) -> str | None:
    """Sizes and sampled blocks of the weights that the run starts from. None if they are random."""
    source = Path(run.model.weights) if run.model.weights else model_folder(run)
    if source is None:
        return None
    prints = []
    try:
        for file in snapshots.weight_files(source) if source.is_dir() else [source]:
            if file.suffix != ".json":
                size = file.stat().st_size
                prints.append(quick_fingerprint(sampled_blocks(str(file), 0, size, WEIGHT_BLOCKS), size))
    except OSError as error:
        raise UserError(f"{source}: cannot read these weights ({error.strerror}). Check the path.") from None
    return digest(prints)
