"""Choosing a language model's files in a folder or a repository, and reading its configs. No code in it is run."""

import json
import os
import re
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from sdjax.formats.hub import Repository, hub_repository, is_hub_name, local_repository
from sdjax.formats.source import as_source
from sdjax.generation.conversion import converted
from sdjax.ir.errors import ModelFileError

CONFIGS = (
    *("config.json", "generation_config.json", "genai_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
_WITH_PAST = "decoder_with_past_model"
# Optimum's names, the best first. A quantised file has a suffix, as in model_q4.onnx.
_DECODERS = ("decoder_model_merged", "model", _WITH_PAST, "decoder_model")
_PART = re.compile(rf"({'|'.join(_DECODERS)}|encoder_model)(.*)\.onnx")
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")


@dataclass(frozen=True)
class Configs:
    """The small files that come with a model, by name."""

    files: Mapping[str, bytes]

    def json(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads(self.files.get(name, b"{}"))
        except ValueError as error:
            raise ModelFileError(f"the model's {name} is no valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise ModelFileError(f"the model's {name} holds no JSON object.")
        return found

    def settings(self) -> dict[str, Any]:
        """Those of generation, such as eos_token_id, from whichever file has them."""
        config = self.json("config.json")
        tables = self.json("genai_config.json").get("model", {}), config, self.json("generation_config.json")
        return {key: value for table in tables for key, value in table.items() if value is not None}

    def context(self) -> int | None:
        settings = self.settings()
        if "relative_attention_num_buckets" in settings:  # T5's n_positions limits nothing
            return None
        rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
        if "context_length" not in settings and rope.get("rope_type", rope.get("type")) == "longrope":
            # Beyond this, the model switches to other frequencies, which a traced export does not have.
            return rope.get(key := "original_max_position_embeddings") or settings.get(key)
        sizes = [settings[key] for key in ("context_length", *_CONTEXT_KEYS) if isinstance(settings.get(key), int)]
        return sizes[0] if sizes and sizes[0] > 0 else None


@dataclass(frozen=True)
class ModelFiles:
    """Attributes:
    first: Of an encoder-decoder in three files, the decoder without a cache, which projects the encoder's results.
    """

    decoder: Path
    configs: Configs
    encoder: Path | None = None
    first: Path | None = None


def _open(source: Any) -> tuple[Repository, str]:
    if is_hub_name(source):
        return hub_repository(source)
    path = Path(os.path.abspath(as_source(source).path or ""))
    folder = path if path.is_dir() else path.parent
    if folder.name == "onnx":  # Optimum leaves the configs one level up
        folder = folder.parent
    return local_repository(folder), "" if path == folder else path.relative_to(folder).as_posix()


def _configs(repository: Repository, folder: PurePosixPath) -> Configs:
    """Each from the model's folder, or else from the nearest one above it."""
    paths = {
        name: str(each / name)
        for each in (*reversed(folder.parents), folder)
        for name in CONFIGS
        if str(each / name) in repository.files
    }
    return Configs({name: repository.fetch(path).read_bytes() for name, path in paths.items()})


def read_configs(source: Any) -> Configs:
    """Those of a folder, of a repository, or beside a tokenizer's file."""
    repository, path = _open(source)
    if path not in repository.files:
        return _configs(repository, PurePosixPath(path))
    beside = _configs(repository, PurePosixPath(path).parent)
    return Configs({**beside.files, "tokenizer.json": repository.fetch(path).read_bytes()})


def find_model(source: Any) -> ModelFiles:
    repository, path = _open(source)
    if path in repository.files and not path.endswith(".safetensors"):
        return _with_parts(repository, path)
    folder = PurePosixPath(path).parent if path in repository.files else PurePosixPath(path)
    configs = _configs(repository, folder)
    names = [] if path in repository.files else repository.within(path)
    if name := _preferred(repository, folder, names, configs):
        return _with_parts(repository, name)
    beside = [each for each in repository.files if PurePosixPath(each).parent == folder]
    weights = [
        each for each in beside if re.fullmatch(r"model.*\.safetensors(\.index\.json)?", PurePosixPath(each).name)
    ]
    if weights and str(folder / "config.json") in beside:
        for each in weights:
            repository.fetch(each)
        found = find_model(converted(repository.fetch(str(folder / "config.json")).parent))
        return ModelFiles(found.decoder, configs, found.encoder)
    others = [each for each in names if each.endswith((".onnx", ".sdjax")) and "encoder_model" not in each]
    return _with_parts(repository, repository.only(others, "language model"))


def _preferred(repository: Repository, folder: PurePosixPath, names: Container[str], configs: Configs) -> str | None:
    """The decoder that genai_config.json names, or else the best of `names` in full precision."""
    if name := configs.json("genai_config.json").get("model", {}).get("decoder", {}).get("filename"):
        if str(folder / name) not in repository.files:
            raise ModelFileError(f"genai_config.json names {name!r}, which {repository.label} does not have.")
        return str(folder / name)
    plain = (str(folder / place / f"{stem}.onnx") for place in ("", "onnx") for stem in _DECODERS)
    return next((each for each in plain if each in names), None)


def is_single_step(decoder: Path) -> bool:
    """Whether a decoder's name says that it takes one token at a time."""
    return decoder.name.startswith(_WITH_PAST)


def saved_names(single_step: bool, has_encoder: bool, has_cache: bool) -> tuple[str, str, str]:
    """Optimum's names for the decoder, the encoder and the first decoder of `ModelFiles`."""
    joint = "decoder_model_merged" if has_cache else "decoder_model"
    stem = _WITH_PAST if single_step else joint if has_encoder else "model"
    return f"{stem}.onnx", "encoder_model.onnx", "decoder_model.onnx"


def read_instead(folder: Path, models: Collection[str], configs: Configs) -> list[str]:
    """The files already in a folder that `find_model` would take its model from, once these are written there."""
    old = local_repository(folder)
    if "genai_config.json" in old.files and "genai_config.json" not in configs.files:
        return ["genai_config.json"]
    new = replace(old, files=[*old.files, *models])
    name = _preferred(new, PurePosixPath(), new.files, configs)
    return [each for each in (_parts(new, name) if name else ()) if each and each not in models]


def _with_parts(repository: Repository, name: str) -> ModelFiles:
    decoder, *others = _parts(repository, name)
    configs = _configs(repository, PurePosixPath(decoder).parent)
    fetched = (repository.fetch_model(each) if each else None for each in others)
    return ModelFiles(repository.fetch_model(decoder), configs, *fetched)


def _parts(repository: Repository, name: str) -> tuple[str, str | None, str | None]:
    """A decoder, with the encoder and the first decoder of the same precision if there are any."""
    path = PurePosixPath(name)
    if (match := _PART.fullmatch(path.name)) is None or match[1] == "model":
        return name, None, None

    def part(*stems: str) -> str | None:
        names = (str(path.with_name(f"{stem}{match[2]}.onnx")) for stem in stems)
        return next((each for each in names if each in repository.files), None)

    if match[1] == "encoder_model":
        decoders = part(*(stem for stem in _DECODERS if stem != "model"))
        return _parts(repository, repository.only([decoders] if decoders else [], "decoder"))
    encoder = part("encoder_model")
    return name, encoder, part("decoder_model") if encoder and match[1] == _WITH_PAST else None
