"""Writing a `transformers` model as ONNX files with a key/value cache. PyTorch only exports: sdjax runs the result."""

import copy
import hashlib
import inspect
import io
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from sdjax.ir.errors import ModelFileError, SdjaxError, UnsupportedError
from sdjax.ir.paths import cache_folder

_LAYOUT = b"1"  # of the files that this module writes; a change outdates the kept ones
_OPSET = 18
_MOST_INLINE = 1 << 24  # bytes. A larger model has its weights as external data.
# Other implementations leave out a mask, or an expert, that the example happens not to need.
_TRACEABLE = {"_attn_implementation": "eager", "_experts_implementation": "batched_mm"}
_LOCAL = {"trust_remote_code": False, "local_files_only": True}
_STEPS, _PAST, _SOURCE = 3, 5, 7  # the example's lengths, which differ so that the tracer cannot confuse them

Inputs = dict[str, tuple[Any, dict[int, str]]]  # an example of each, and its open axes


def is_transformers_model(source: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(source).__mro__)


def converted(folder: Path) -> Path:
    """The folder with the ONNX form of a safetensors checkpoint, which is made once and kept in the user's cache."""
    digest = hashlib.sha256(_LAYOUT + (folder / "config.json").read_bytes())
    for file in sorted(folder.glob("*.safetensors")):
        digest.update(repr((str(file.resolve()), (stat := file.stat()).st_size, stat.st_mtime_ns)).encode())
    home = cache_folder("converted")
    if not (target := home / digest.hexdigest()[:32]).is_dir():
        model = _pretrained(folder)
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            (staged := Path(scratch, "model")).mkdir()
            export(model, staged)
            try:
                staged.rename(target)
            except OSError:
                if not target.is_dir():  # otherwise another process was quicker
                    raise
    return target


def _pretrained(folder: Path) -> Any:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise UnsupportedError(
            f"{str(folder)!r} has no ONNX model, and converting its safetensors needs PyTorch and transformers: "
            'pip install "sdjax[transformers]".'
        ) from error
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
        kind: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            is_speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
            kind = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
        model, report = kind.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **_LOCAL
        )
    except Exception as error:  # each library below it has errors of its own
        raise ModelFileError(f"transformers cannot read {str(folder)!r} as a language model: {error}") from error
    if missing := report["missing_keys"]:  # transformers has made them up
        raise ModelFileError(f"{str(folder)!r} lacks weights that a language model needs, such as {min(missing)!r}.")
    return model


def export(model: Any, folder: Path) -> None:
    """Write `model` in float32, and leave it as it was."""
    import torch

    if not model.can_generate():
        raise UnsupportedError(f"a {type(model).__name__} has no language-model head, so it cannot generate.")
    if model.dtype != torch.float32 or model.device.type != "cpu":
        model = copy.deepcopy(model).to("cpu", torch.float32)
    modes = {module: module.training for module in model.modules()}
    configs = [module.config for module in modes if hasattr(getattr(module, "config", None), "_attn_implementation")]
    changes = [(c, name, setting) for c in configs for name, setting in _TRACEABLE.items() if hasattr(c, name)]
    for rotary in (module for module in modes if getattr(module, "rope_type", None) == "longrope"):
        # Its switch to the frequencies for long texts cannot be exported, so the context ends before that.
        changes += [(rotary, "rope_type", "default"), (rotary, "inv_freq", rotary.original_inv_freq)]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    try:
        model.eval()
        for change in changes:
            setattr(*change)
        with torch.no_grad(), warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            (_export_encoder_decoder if model.config.is_encoder_decoder else _export_decoder)(model, folder)
        (folder / "config.json").write_text(model.config.to_json_string(use_diff=False))
        (folder / "generation_config.json").write_text(model.generation_config.to_json_string())
    except SdjaxError:
        raise
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot export this {type(model).__name__} with a cache: {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training
        for original in originals:
            setattr(*original)


def _tokens(length: int, axis: str) -> tuple[Any, dict[int, str]]:
    import torch

    return torch.ones((2, length), dtype=torch.int64), {0: "batch_size", 1: axis}


def _tensors(cache: Any, prefix: str, part: str = "") -> dict[str, Any]:
    return {
        f"{prefix}.{n}.{part}{kind}": tensor
        for n, layer in enumerate(cache.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _cache(tensors: Sequence[Any]) -> Any:
    """A cache with no config, which therefore keeps all steps. A sliding window is then a mask."""
    from transformers import DynamicCache

    cache = DynamicCache()
    for n, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys.detach(), values.detach(), n)
        cache.layers[n].keys, cache.layers[n].values = keys, values
    return cache


def _past(cache: Any, axis: str, part: str = "") -> Inputs:
    return {name: (x, {0: "batch_size", 2: axis}) for name, x in _tensors(cache, "past_key_values", part).items()}


def _export_decoder(model: Any, folder: Path) -> None:
    model(input_ids=_tokens(_PAST, "")[0], past_key_values=(example := _cache([])), use_cache=True)
    if not example.layers or example.get_seq_length() != _PAST:
        raise UnsupportedError(f"a {type(model).__name__} keeps something other than keys and values between steps.")

    def forward(tokens: Any, mask: Any, *past: Any) -> dict[str, Any]:
        # As in transformers' own `generate`, positions follow from the mask, so a batch can be padded on the left.
        extra = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, past[0].shape[2] :]} if positioned else {}
        found = model(input_ids=tokens, attention_mask=mask, past_key_values=_cache(past), use_cache=True, **extra)
        return {"logits": found.logits, **_tensors(found.past_key_values, "present")}

    positioned = "position_ids" in inspect.signature(model.forward).parameters
    inputs = {
        "input_ids": _tokens(_STEPS, "sequence_length"),
        "attention_mask": _tokens(_PAST + _STEPS, "past_sequence_length + sequence_length"),
    }
    _write(model, forward, inputs | _past(example, "past_sequence_length"), folder / "model.onnx")


def _export_encoder_decoder(model: Any, folder: Path) -> None:
    """The encoder's file also gives the keys and values of cross-attention, so no weight is in both files."""
    import torch
    from transformers import EncoderDecoderCache

    config, source = model.config, Inputs()
    if model.main_input_name == "input_ids":
        source = {name: _tokens(_SOURCE, "encoder_sequence_length") for name in ("input_ids", "attention_mask")}
    elif config.model_type == "whisper":
        features = torch.zeros((2, config.num_mel_bins, 2 * config.max_source_positions))
        source = {"input_features": (features, {0: "batch_size"})}
    else:
        raise UnsupportedError(f"a {type(model).__name__} reads {model.main_input_name}, which sdjax cannot make.")

    def start(*arrays: Any) -> Any:
        cache = EncoderDecoderCache(_cache([]), _cache([]))
        tokens = torch.ones((arrays[0].shape[0], _PAST), dtype=torch.int64)
        given = dict(zip(source, arrays, strict=True))
        return model(**given, decoder_input_ids=tokens, past_key_values=cache, use_cache=True)

    def encode(*arrays: Any) -> dict[str, Any]:
        found = start(*arrays)
        crossed = _tensors(found.past_key_values.cross_attention_cache, "present", "encoder.")
        return {"last_hidden_state": found.encoder_last_hidden_state, **crossed}

    _write(model, encode, source, folder / "encoder_model.onnx")
    example = start(*(x for x, _ in source.values()))
    own = _past(example.past_key_values.self_attention_cache, "past_sequence_length", "decoder.")
    inputs = {
        "input_ids": _tokens(_STEPS, "sequence_length"),
        "encoder_hidden_states": (example.encoder_last_hidden_state, {0: "batch_size", 1: "encoder_sequence_length"}),
        **own,
        **_past(example.past_key_values.cross_attention_cache, "encoder_sequence_length", "encoder."),
        **({"encoder_attention_mask": source["attention_mask"]} if "attention_mask" in source else {}),
    }

    def decode(tokens: Any, states: Any, *rest: Any) -> dict[str, Any]:
        cache = EncoderDecoderCache(_cache(rest[: len(own)]), _cache(rest[len(own) : 2 * len(own)]))
        extra = {"attention_mask": rest[-1]} if "attention_mask" in source else {}
        found = model(
            decoder_input_ids=tokens, encoder_outputs=(states,), past_key_values=cache, use_cache=True, **extra
        )
        return {"logits": found.logits, **_tensors(found.past_key_values.self_attention_cache, "present", "decoder.")}

    _write(model, decode, inputs, folder / "decoder_with_past_model.onnx")


def _write(model: Any, function: Callable[..., Mapping[str, Any]], inputs: Inputs, path: Path) -> None:
    import torch

    # The wrapper takes the model's modules as its own, so that nodes and weights have the names that PEFT uses.
    wrapper = type("Model", (torch.nn.Module,), {"forward": lambda _, *arrays: tuple(function(*arrays).values())})()
    wrapper._modules, wrapper._parameters, wrapper._buffers = model._modules, model._parameters, model._buffers
    examples = tuple(x for x, _ in inputs.values())
    outputs = list(function(*examples))
    axes = {name: open_axes for name, (_, open_axes) in inputs.items()}
    axes |= {name: {0: "batch_size", 2 if name.startswith("present") else 1: f"{name}_length"} for name in outputs}
    torch.onnx.export(
        wrapper.eval(),
        examples,
        str(path),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes=axes,
        opset_version=_OPSET,
        dynamo=False,
    )
    if path.stat().st_size > _MOST_INLINE:
        import onnx

        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}.data")
