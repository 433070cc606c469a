"""`LanguageModel`: a decoder with its tokenizer, to generate with, tune and save."""

from __future__ import annotations

import json
import numbers
import os
import reprlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optax

from sdjax.api.execution import arrange, resting
from sdjax.api.loading import load
from sdjax.api.names import default_outputs, name_of
from sdjax.api.options import options_of
from sdjax.api.samediff import SameDiff
from sdjax.formats.atomic import replacing
from sdjax.generation import conversion, peft, tuning
from sdjax.generation.encoders import Encoder
from sdjax.generation.folders import (
    Configs,
    ModelFiles,
    find_model,
    is_single_step,
    read_configs,
    read_instead,
    saved_names,
)
from sdjax.generation.generator import Generator, Options
from sdjax.generation.text import Text, configs_of
from sdjax.ir.errors import ArgumentError, GraphError, SaveError, ShapeError, UnknownNameError, UnsupportedError, count
from sdjax.ir.graph import Value, VariableType
from sdjax.ir.paths import as_path
from sdjax.listeners.history import History
from sdjax.lowering.decoders.wiring import Wiring, find_wiring
from sdjax.runtime.sharding import Sharding, read_layout
from sdjax.train.config import TrainingConfig
from sdjax.train.optimizer import matching


class _Prompts(NamedTuple):
    rows: list[Any]  # token ids, or audio
    is_batch: bool
    as_text: bool
    continues: bool  # the answer carries on from the prompt, as it does not in a chat


class LanguageModel:
    """A decoder, or an encoder-decoder, with its tokenizer.

    Args:
        source: A file, a folder, "hf://org/repo", a `SameDiff`, or a `transformers` model. A folder or a repository
            gives what its genai_config.json names, else its full-precision ONNX model, else its safetensors, which
            PyTorch converts once.
        tokenizer: A tokenizer.json, a folder or an hf:// name with one, or a fast tokenizer. By default the one
            beside the model. Token ids need none.
        mesh, sharding: As for `SameDiff.output`. The model generates and trains on that mesh.
        options: As for `sdjax.load`, such as `device` and `disk_cache`.

    Attributes:
        graph: The decoder. Its edits, such as `add_lora`, apply from the next call on.
        encoder: The encoder, if there is one.
    """

    def __init__(
        self, source: Any, tokenizer: Any = None, *, mesh: Any = None, sharding: Sharding = None, **options: Any
    ) -> None:
        self.encoder: SameDiff | None = None
        self._first: SameDiff | None = None
        self._single, self._configs = False, Configs({})
        if isinstance(source, SameDiff):
            if options:
                raise ArgumentError(f"{min(options)}= is for loading. Set it on the SameDiff itself.")
            self.graph = source
        elif isinstance(source, str | os.PathLike):
            self._load(find_model(source), options)
        elif conversion.is_transformers_model(source):
            with tempfile.TemporaryDirectory() as folder:
                conversion.export(source, Path(folder))
                self._load(find_model(folder), options)
        else:
            self.graph = load(source, **options)
        if tokenizer is not None:
            given = read_configs(tokenizer) if isinstance(tokenizer, str | os.PathLike) else configs_of(tokenizer)
            own = {name: data for name, data in given.files.items() if "token" in name or "template" in name}
            self._configs = Configs({**given.files, **self._configs.files, **own})
        self._text = Text(self._configs)
        self._layout = read_layout(mesh, sharding, None, False, self._matching, self.graph._runtime.weights.last_layout)
        self._known: tuple[Any, Generator] | None = None
        self._training: tuple[Generator, SameDiff, dict[Value, Value]] | None = None
        self._generator()  # so that a graph which is no language model is refused now

    def _load(self, files: ModelFiles, options: Mapping[str, Any]) -> None:
        self.graph, self._configs = load(files.decoder, **options), files.configs
        self.encoder, self._first = (load(path, **options) if path else None for path in (files.encoder, files.first))
        self._single = is_single_step(files.decoder)

    def _parts(self) -> list[SameDiff]:
        return self._halves() if self._first is None else [*self._halves(), self._first]

    def _matching(self, pattern: Any) -> list[Value]:
        """The stored tensors that a key of `sharding` stands for, in any of the model's graphs."""
        found, name = list[Value](), name_of(self.graph._graph, pattern)
        for sd in self._parts():
            with suppress(UnknownNameError):
                found += matching(sd._graph, name, "sharding")
        return found or matching(self.graph._graph, name, "sharding")  # which raises

    def _generator(self) -> Generator:
        for part in self._parts():
            if not part._state.mesh_depth:
                arrange(part, self._layout or resting(self.graph))
        sd = self.graph
        version = (*((each._graph, each._graph.revision) for each in self._halves()), *default_outputs(sd))
        if self._known is None or self._known[0] != version:
            wiring, encoder = self._wiring(sd), None
            if self.encoder is not None:
                projector = sd if self._first is None else self._first
                own = wiring if self._first is None else self._wiring(self._first)
                encoder = Encoder(self.encoder._runtime, (projector._runtime, own, own.first) if own.first else None)
            limits = self._configs.context(), wiring.context, None if wiring.caches else wiring.fixed_steps
            context, settings = min(filter(None, limits), default=None), self._configs.settings()
            self._known = version, Generator(sd._runtime, wiring, encoder, self._text, settings, context, self._single)
        return self._known[1]

    def _wiring(self, sd: SameDiff) -> Wiring:
        return find_wiring(sd._graph, default_outputs(sd), has_encoder=self.encoder is not None)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer of the package `tokenizers`, with `encode` and `decode`."""
        return self._text.tokenizer

    @property
    def context_length(self) -> int | None:
        """The most tokens that a prompt and its continuation may have, if that is known."""
        return self._generator().context

    def __repr__(self) -> str:
        kind = "decoder" if self.encoder is None else "encoder-decoder"
        return f"<LanguageModel: {kind}, {self._generator().wiring.vocabulary:,} tokens in its vocabulary>"

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1,
        stop: Any = None,
        seed: int | None = None,
        language: str | None = None,
    ) -> Any:
        """What follows each prompt: text for a text, a chat or audio, and a list of ids for token ids.

        Args:
            prompts: A text, a chat (a list of dicts with "role" and "content"), a list of token ids, an array of
                16 kHz audio for Whisper, or a list of any one of these, which gives a list.
            max_new_tokens: By default 256, or as many as the context has room for.
            temperature: 0 takes the likeliest token. Above 0 it samples, from the `top_k` likeliest tokens and from
                the fewest whose probabilities sum to `top_p`.
            repetition_penalty: Above 1, makes the tokens of the text so far less likely.
            stop: Strings and token ids that end the text. Ids, or `[]`, replace the model's own stop tokens. Text
                ends before the stop, and a list of ids ends with it.
            seed: Makes sampling repeatable.
            language: Of Whisper's audio, such as "en". By default it is detected.
        """
        options = Options(max_new_tokens, temperature, top_k, top_p, repetition_penalty, stop, seed, language)
        given = self._read(prompts)
        steps = list(self._generator().steps(given.rows, options, continues=given.continues, as_text=given.as_text))
        rows = [[step[n] for step in steps if step[n] is not None] for n in range(len(given.rows))]
        found = ["".join(row) for row in rows] if given.as_text else rows
        return found if given.is_batch else found[0]

    def stream(self, prompts: Any, max_new_tokens: int | None = None, **options: Any) -> Iterator[Any]:
        """As `generate`, but yields each piece of text or token id as it comes.

        For a list of prompts it yields a list at each step, with None for those that have ended.
        """
        given, checked = self._read(prompts), Options(max_new_tokens, **options)
        steps = self._generator().steps(given.rows, checked, continues=given.continues, as_text=given.as_text)
        return steps if given.is_batch else (found for (found,) in steps if found != "")

    def log_likelihood(self, texts: Any) -> Any:
        """The natural logarithm of the probability of a text's tokens after its first, or an array for several texts.

        Args:
            texts: As for `fit`: of a chat, or a (prompt, answer) pair, only the answers count.
        """
        is_batch = not _is_one(texts)
        examples = self._examples(texts if is_batch else [texts], "log_likelihood")
        scores = self._generator().scores([each.tokens for each in examples], [each.source for each in examples])
        sums = [
            float(x.sum(dtype=float, where=each.learned[1:] or False)) for x, each in zip(scores, examples, strict=True)
        ]
        return np.array(sums) if is_batch else sums[0]

    def _read(self, prompts: Any) -> _Prompts:
        encoder = self._generator().encoder
        if encoder and encoder.hears:
            return _read_audio(prompts, as_text="tokenizer.json" in self._configs.files)
        is_batch = not _is_one(prompts, pairs=False)
        items, rows = _listed(prompts) if is_batch else [prompts], []
        for item in items:
            if isinstance(item, str):
                rows.append(self._text.encode(item))
            else:
                rows.append(self._text.encode_chat(item) if _is_chat(item) else _token_ids(item))
        if len(kinds := {isinstance(item, str) or _is_chat(item) for item in items}) > 1:
            raise ArgumentError("a list of prompts takes either texts and chats, or lists of token ids, and not both.")
        return _Prompts(rows, is_batch, True in kinds, encoder is None and not any(map(_is_chat, items)))

    def _examples(self, items: Any, caller: str) -> list[tuning.Example]:
        generator, found = self._generator(), []
        if generator.encoder and generator.encoder.hears:
            raise UnsupportedError(f"{caller} takes texts, and this model hears audio.")
        for item in _listed(items):
            if generator.encoder:
                if not _is_pair(item):
                    raise ArgumentError(f"an encoder-decoder takes (source, target) tuples, not {reprlib.repr(item)}.")
                source, target = (self._text.encode(x) if isinstance(x, str) else _token_ids(x) for x in item)
                generator.require_fitting([source])
                start = generator.decoder_start(Options())
                found.append(tuning.Example(start + target, [False] * len(start) + [True] * len(target), source))
            elif _is_chat(item):
                found.append(tuning.Example(*self._text.encode_answers(item)))
            elif _is_pair(item) and isinstance(item[0], str) and isinstance(item[1], str):
                found.append(tuning.Example(*self._text.encode_pair(*item)))
            elif _is_pair(item):
                prompt, answer = map(_token_ids, item)
                found.append(tuning.Example(prompt + answer, [False] * len(prompt) + [True] * len(answer)))
            else:
                tokens = self._text.encode(item) if isinstance(item, str) else _token_ids(item)
                found.append(tuning.Example(tokens, [True] * len(tokens)))
        generator.require_fitting([each.tokens for each in found])
        return found

    def fit(
        self,
        texts: Any,
        epochs: int = 1,
        *,
        updater: Any = None,
        batch_size: int = 4,
        shuffle: bool = True,
        seed: int = 0,
        validation: Any = None,
        listeners: Any = (),
        **config: Any,
    ) -> History:
        """Train the variables of `graph` to predict each next token. A batch's loss is the mean over its tokens.

        Args:
            texts: A list of texts, lists of token ids, chats, or (prompt, answer) tuples. Of the last two, only the
                answers are learned. An encoder-decoder takes only tuples, and its encoder is trained too.
            updater: An optax transformation. By default the last call's, with its state, or AdamW at 1e-4.
            seed: Of the shuffling.
            validation: More of the same, whose loss is measured after each epoch.
            config: Other fields of a `TrainingConfig`, such as `clip_norm`, `accumulation_steps` and `remat`.
        """
        generator, size = self._generator(), count(batch_size, "batch_size")
        wiring, batches = generator.wiring, []
        for given in (texts,) if validation is None else (texts, validation):
            examples = self._examples([given] if _is_one(given, pairs=False) else given, "fit")
            if not examples or not all(any(each.learned[1:]) for each in examples):
                raise ArgumentError("fit needs examples, each with a second token or an answer to learn.")
            batches.append(tuning.Batches(examples, wiring, size, generator.context, generator.encoder))
        # Of an encoder-decoder, the file with a cache takes one token only if another file takes the first ones.
        if wiring.first is None and (
            wiring.fixed_steps or (self._single if self.encoder is None else self._first is not None)
        ):
            raise UnsupportedError("this decoder takes one token at a time, so train the merged one or model.onnx.")
        halves = self._halves()
        if not any(sd._graph.of_kind(VariableType.VARIABLE) for sd in halves):
            raise GraphError("the graph has nothing to train. Use lm.graph.add_lora(...) or lm.graph.unfreeze(...).")
        with self.graph._runtime.lock, halves[-1]._runtime.lock:  # a training step donates the weights
            tied = tuning.tied_tables(self.graph._graph, self.encoder._graph) if self.encoder is not None else {}
            trainee = self._trainee(generator, tied)
            for sd in halves:
                trainee._runtime.weights.overwritten |= tuning.stand_ins(
                    trainee._graph, sd._runtime.weights.overwritten
                )
                sd._runtime.weights.overwritten.clear()
            if (current := trainee.training_config) is None:
                current = trainee.training_config = TrainingConfig(optax.adamw(1e-4) if updater is None else updater)
            for name, value in (config if updater is None else {"updater": updater, **config}).items():
                setattr(current, name, value)
            batches[0].seed, batches[0].passes = count(seed, "seed", 0) if shuffle else None, current.epoch_count
            if layout := self.graph._runtime.weights.layout:
                specs = {v: x for value, x in layout.specs.items() for v in tuning.stand_ins(trainee._graph, {value})}
                layout = replace(layout, specs=specs)
            arrange(trainee, layout)
            trainee._runtime.weights.writes += 1  # the halves may have replaced the arrays that its last step holds
            try:
                held_out, mesh = batches[1] if batches[1:] else None, layout and layout.mesh
                return trainee.fit(batches[0], epochs, validation=held_out, listeners=listeners, mesh=mesh)
            finally:
                baked = tuning.originals(trainee._graph, trainee._runtime.weights.baked)
                for sd in halves:
                    sd._runtime.weights.writes += 1
                    sd._runtime.weights.baked |= baked  # so that to set one is an edit
                for table, same in tied.items():
                    halves[-1][table.name].value = self.graph[same.name].value

    def _halves(self) -> list[SameDiff]:
        return [self.graph] if self.encoder is None else [self.graph, self.encoder]

    def _trainee(self, generator: Generator, tied: dict[Value, Value]) -> SameDiff:
        if self._training is None or self._training[0] is not generator or self._training[2] != tied:
            sd = self.graph
            trainee = SameDiff._of(
                tuning.training_graph(sd._graph, generator.wiring, generator.encoder),
                sd.seed,
                sd.precision,
                options_of(sd),
            )
            losses = trainee.loss.sparse_softmax_cross_entropy(trainee[tuning.LOGITS], trainee[tuning.LABELS])
            loss = (losses * trainee[tuning.SHARES]).sum()
            trainee.set_loss_variables(loss if "loss" in trainee else loss.rename("loss"))
            self._training = generator, trainee, tied
        return self._training[1]

    def save(self, folder: Any) -> None:
        """Write a folder with the ONNX model, its configs and its tokenizer, for sdjax or ONNX Runtime.

        Adapters are merged into their weights. Those of quantised weights are written as nodes.
        """
        target, wiring = _made(folder), self._generator().wiring
        names = saved_names(self._single, self.encoder is not None, bool(wiring.caches))
        parts = zip(names, (self.graph, self.encoder, self._first), strict=True)
        models = {name: sd for name, sd in parts if sd is not None}
        files, genai = dict(self._configs.files), self._configs.json("genai_config.json")
        if decoder := genai.get("model", {}).get("decoder"):
            decoder["filename"] = names[0]
            files["genai_config.json"] = json.dumps(genai, indent=2).encode()
        if others := read_instead(target, models, Configs(files)):
            raise SaveError(
                f"{str(target)!r} has {others[0]}, which would be read in place of {names[0]} or with it. "
                "Use a new folder."
            )
        for name, sd in models.items():
            sd.save(target / name)
        for file_name, data in files.items():
            with replacing(target / file_name) as file:
                file.write(data)

    def save_adapter(self, folder: Any) -> None:
        """Write the LoRA adapters as PEFT does, for `PeftModel.from_pretrained` or `load_adapter`."""
        adapters, modules, settings = {}, self._modules(), self._configs.settings()
        for sd in self._halves():
            for weights, factors in peft.factors_by_weights(sd._graph).items():
                a, b, module = *(sd[value.name].value for value in factors[:2]), modules.get(weights, "")
                # The builder of onnxruntime-genai joins three modules, unless the source model has them joined.
                is_fused = "type" in settings and "phi3" not in settings["type"] and "qkv_proj" in module
                if not module or module in adapters or a.ndim != 2 or is_fused:
                    raise UnsupportedError(f"{weights.name!r} is not the matrix of one PyTorch module, as PEFT needs.")
                adapters[module] = peft.Adapter(*((a.T, b.T) if factors.transposed else (a, b)), factors.scale)
        if not adapters:
            raise GraphError("the graph has no adapter. Use lm.graph.add_lora(...).")
        peft.write_adapters(adapters, _made(folder), settings)

    def load_adapter(self, source: Any) -> None:
        """Add the LoRA adapters of a PEFT folder or hf:// name. Where the graph has one already, set its values."""
        modules = self._modules()
        found = {v: each for name, each in peft.read_adapters(source).items() for v in peft.weights_for(name, modules)}
        for weights, adapter in found.items():
            inputs, outputs, shape = adapter.a.shape[1], len(adapter.b), weights.type.shape or ()
            if sorted(shape, key=str) != sorted((inputs, outputs), key=str) and (
                len(shape) == 2 or shape[0] != outputs
            ):
                raise ShapeError(
                    f"an adapter from {inputs} to {outputs} features does not fit {weights.name!r} {shape}."
                )
        for sd in self._halves():
            if own := {weights: adapter for weights, adapter in found.items() if weights in sd._graph.arrays}:
                _set_adapters(sd, own)

    def _modules(self) -> dict[Any, str]:
        found = peft.modules_by_weights(self.graph._graph, genai="genai_config.json" in self._configs.files)
        for weights, name in (
            peft.modules_by_weights(self.encoder._graph, genai=False).items() if self.encoder is not None else ()
        ):
            # Optimum exports the encoder by itself, so its paths start inside it.
            found[weights] = name if {"encoder", "decoder"} & set(name.split(".")) else f"encoder.{name}"
        return found


def _set_adapters(sd: SameDiff, adapters: Mapping[Any, peft.Adapter]) -> None:
    present = peft.factors_by_weights(sd._graph)
    new = {value: (len(each.a), each.scale) for value, each in adapters.items() if value not in present}
    for rank, scale in dict.fromkeys(new.values()):
        sd.add_lora([v.name for v, kind in new.items() if kind == (rank, scale)], rank=rank, alpha=scale * rank)
    arrays, present = {}, peft.factors_by_weights(sd._graph)
    for weights, adapter in adapters.items():
        factors = present[weights]
        for value, array in ((factors.a, adapter.a), (factors.b, adapter.b * (adapter.scale / factors.scale))):
            arrays[value.name] = array.T if factors.transposed else array
    sd.load_weights(arrays, strict=False)


def _made(folder: Any) -> Path:
    try:
        (path := as_path(folder)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SaveError(f"cannot make the folder {str(folder)!r}: {error.strerror}.") from None
    return path


def _listed(items: Any) -> list[Any]:
    if isinstance(items, Mapping | bytes) or not isinstance(items, Iterable):
        raise ArgumentError(f"expected a text, a chat, token ids or a list of them, not {reprlib.repr(items)}.")
    return list(items.tolist() if hasattr(items, "tolist") else items)


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and not isinstance(item[0], numbers.Number)


def _is_one(item: Any, *, pairs: bool = True) -> bool:
    """Whether it is one prompt or example, and not a list of them."""
    if isinstance(item, str) or _is_chat(item) or (pairs and _is_pair(item)):
        return True
    return (getattr(item, "ndim", 0) == 1 and np.asarray(item).dtype.kind not in "OUT") or (
        isinstance(item, Sequence) and bool(item) and isinstance(item[0], numbers.Number)
    )


def _token_ids(item: Any) -> list[int]:
    ids = _listed(item)
    if not all(isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in ids):
        raise ArgumentError(f"token ids are whole numbers, not {reprlib.repr(item)}.")
    return [int(each) for each in ids]


def _read_audio(given: Any, as_text: bool) -> _Prompts:
    """One array is samples [time], features [bands, frames], or a batch of features."""
    is_batch = (isinstance(given, list | tuple) and not _is_one(given, pairs=False)) or getattr(given, "ndim", 0) == 3
    rows = [np.asarray(each) for each in (given if is_batch else [given])]
    if not all(row.dtype.kind == "f" and row.ndim in (1, 2) for row in rows):
        raise ArgumentError("this model takes audio: float samples at 16 kHz, or log-mel features [bands, frames].")
    return _Prompts(rows, is_batch, as_text, continues=False)
