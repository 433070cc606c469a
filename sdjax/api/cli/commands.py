"""What each subcommand does. A function's name is the command's, and its docstring is the help."""

import json
import statistics
import time
from argparse import Namespace
from dataclasses import fields
from typing import Any

from sdjax.api.cli.arrays import flattened, load_feeds, preview, require_array_file, write_arrays
from sdjax.api.cli.report import as_text, describe, describe_refused, describe_signatures
from sdjax.api.cli.terminal import Exit, say
from sdjax.api.debug.verify import verify as verify_model
from sdjax.api.language_model import LanguageModel
from sdjax.api.loading import load
from sdjax.api.samediff import SameDiff
from sdjax.formats.atomic import replacing
from sdjax.formats.limits import Limits
from sdjax.formats.registry import alternatives, format_to_read, format_to_write, written_suffixes
from sdjax.formats.source import DEFAULT_SIGNATURE, as_source
from sdjax.ir.errors import ArgumentError, UnsupportedError, count, listing
from sdjax.runtime.weights import default_device


def inspect(options: Namespace) -> Exit:
    """List a model's signatures, inputs, outputs, weights and ops, and all in it that is unsupported."""
    signatures = describe_signatures(options.model)
    if signatures and options.signature is None and not options.output and DEFAULT_SIGNATURE not in signatures:
        options.signature = next(iter(signatures))
    try:
        found = describe(_load(options))
    except UnsupportedError as error:
        found = describe_refused(options.model, error)
    if signatures:
        shown = options.signature or (DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in signatures else None)
        found |= {"signature": shown, "signatures": signatures}
    say(json.dumps(found, indent=2) if options.json else as_text(found))
    return Exit.UNSUPPORTED if found["unsupported"] else Exit.OK


def draw(options: Namespace) -> Exit:
    """Draw a model's graph as SVG."""
    if options.save is not None and not options.save.lower().endswith(".svg"):
        raise ArgumentError(f"{options.save!r} must end in .svg.")
    svg = _load(options).draw(options.scope, depth=options.depth)
    if options.save is None:
        say(svg)
    else:
        with replacing(options.save) as file:
            file.write(svg.encode())
    return Exit.OK


def run(options: Namespace) -> Exit:
    """Run a model on arrays from files, or on random ones."""
    if options.save is not None:
        require_array_file(options.save)
    sd = _load(options)
    results = dict(flattened(sd.output(load_feeds(sd, options))))
    if options.save is not None:
        write_arrays(results, options.save)
    for name, array in results.items():
        say(preview(name, array, elements=options.save is None))
    return Exit.OK


def convert(options: Namespace) -> Exit:
    """Write a model in another format."""
    if options.format is None and not options.target.lower().endswith(suffixes := written_suffixes()):
        raise ArgumentError(f"{options.target!r} must end in {alternatives(suffixes)}, unless --format is given.")
    format = format_to_write(options.target, options.format).name  # before the load, which can be slow
    chosen = {} if options.opset is None else {"opset": options.opset}
    _load(options).save(options.target, format=format, **chosen)
    return Exit.OK


def verify(options: Namespace) -> Exit:
    """Compare every tensor of an ONNX model with ONNX Runtime's."""
    if format_to_read(as_source(options.model)).name != "onnx":
        raise UnsupportedError(f"verify takes ONNX models, and {options.model!r} is of another format.")
    if options.input_shape:
        raise ArgumentError("verify runs the file as it is. Convert it with --input-shape, and verify the result.")
    feeds = load_feeds(_load(options), options)
    found = verify_model(options.model, feeds, rtol=options.rtol, atol=options.atol, **_loading(options))
    say(repr(found))
    return Exit.OK if found else Exit.DIFFERENT


def bench(options: Namespace) -> Exit:
    """Time a model: loading it, its first run, which compiles, and later runs."""
    runs = count(options.runs, "--runs")
    loading, sd = _timed(_load, options)
    feeds = load_feeds(sd, options)
    first, *later = (_timed(sd.output, feeds)[0] for _ in range(1 + runs))
    times = {"load": loading, "first_run": first, "median": statistics.median(later)}
    times |= {"fastest": min(later), "slowest": max(later)}
    device, shapes = str(sd.device or default_device()), {name: array.shape for name, array in feeds.items()}
    if options.json:
        figures = {f"{name}_ms": millis for name, millis in times.items()}
        say(json.dumps({"device": device, "inputs": shapes, "runs": runs, **figures}, indent=2))
    else:
        say(f"{runs:,} runs on {device}" + "".join(f", {name!r} {shape}" for name, shape in shapes.items()))
        say("\n".join(f"{name.replace('_', ' '):<10}{millis:12,.3f} ms" for name, millis in times.items()))
    return Exit.OK


def generate(options: Namespace) -> Exit:
    """Continue a text with a language model, and print it as it comes."""
    model = LanguageModel(options.model, options.tokenizer, device=options.device)
    prompt = [{"role": "user", "content": options.prompt}] if options.chat else options.prompt
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "stop", "seed")
    for piece in model.stream(prompt, **{name: getattr(options, name) for name in names}):
        say(piece.replace("\t", "    "), end="")
    say("")
    return Exit.OK


def _load(options: Namespace) -> SameDiff:
    return load(
        options.model, signature=options.signature, shapes=dict(options.input_shape) or None, **_loading(options)
    )


def _loading(options: Namespace) -> dict[str, Any]:
    known, limits = [field.name for field in fields(Limits) if field.name.startswith("max_")], dict(options.limit)
    if unknown := limits.keys() - known:
        raise ArgumentError(f"there is no limit {min(unknown)!r}. There are {listing(known)}.")
    return {"outputs": options.output, "limits": Limits(**limits), "device": getattr(options, "device", None)}


def _timed(function: Any, *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return 1e3 * (time.perf_counter() - start), result
