"""Large models as their authors published or PyTorch exported them, against ONNX Runtime at two input sizes."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy import signal

import sdjax
from tests.importers.onnx.making import run_in_onnxruntime
from tests.importers.onnx.test_minilm import padded
from tests.support import downloaded, missing

pytestmark = pytest.mark.large

EXPORTERS = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])


def exported(name):
    path = Path(os.environ.get("SDJAX_MODELS", "~/.cache/sdjax-tests")).expanduser() / f"{name}.onnx"
    if not path.exists():
        missing(f"there is no {path}; run tools/export_torch_models.py")
    return str(path)


def matches(path, batches, tolerance):
    """The model, once it has given ONNX Runtime's result for each batch to within `tolerance` of its largest value."""
    sd = sdjax.load(path)
    for feeds in batches:
        (actual,), (expected,) = sd.output(feeds).values(), run_in_onnxruntime(path, feeds)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)
    return sd


def trainable(sd):
    return sum(x.size for x in sd.as_function()[1].values())


@EXPORTERS
def test_resnet50(exporter):
    rng = np.random.default_rng(0)
    batches = [{"pixel_values": np.float32(rng.normal(size=shape))} for shape in [(1, 3, 224, 224), (2, 3, 97, 130)]]
    sd = matches(exported(f"resnet50-{exporter}"), batches, 2e-5)
    assert trainable(sd) == 25_530_472  # PyTorch's count, less a gain for each batch norm that the exporter folded


@EXPORTERS
def test_distilgpt2(exporter):
    rng = np.random.default_rng(0)
    masks = [np.int64(np.arange(max(ends)) < np.c_[ends]) for ends in ([5], [17, 9, 12])]
    batches = [{"input_ids": rng.integers(0, 50257, mask.shape), "attention_mask": mask} for mask in masks]
    sd = matches(exported(f"distilgpt2-{exporter}"), batches, 2e-5)
    assert trainable(sd) == 81_912_576 + (exporter == "torchscript") * 50257 * 768  # which unties the head


def test_piper():
    path = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    rng, noiseless = np.random.default_rng(0), np.float32([0, 1, 0])
    texts = [rng.integers(1, 100, (1, length)) for length in (12, 31)]
    matches(path, [{"input": x, "input_lengths": np.int64([x.size]), "scales": noiseless} for x in texts], 5e-4)


SPECTRUM = "/decoder/decoder/generator/STFT_output_0"
FEATURES = "/decoder/decoder/generator/Concat_3_output_0"  # the magnitudes and phases of SPECTRUM
PHONEMES = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 123, 54, 46, 4, 0]


def spectral_distance(a, b):
    """The relative error between the magnitudes of two waveforms' spectrograms."""
    first, second = (np.abs(signal.stft(x, nperseg=512)[2]) for x in (a, b))
    return np.linalg.norm(first - second) / np.linalg.norm(second)


@pytest.mark.parametrize("phonemes", [PHONEMES, [*PHONEMES[:7], 4, 0]], ids=len)
def test_kokoro(phonemes):
    """Kokoro takes the phase of bins that hold only rounding, so not even ONNX Runtime gives its own waveform twice.

    So it is matched element by element up to those phases, and again from them on; and as a whole by spectrogram.
    """
    path = downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    style = np.float32(np.random.default_rng(2).normal(size=(1, 256)) * 0.1)
    feeds = {"input_ids": np.int64([phonemes]), "style": style, "speed": np.float32([1])}
    proto = onnx.load(path)
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, [SPECTRUM, FEATURES]))
    waveform, spectrum, features = run_in_onnxruntime(proto, feeds)
    (optimised,) = onnxruntime.InferenceSession(path).run(None, feeds)
    peak = np.abs(waveform).max()

    sd = sdjax.load(path)
    ours = sd.output(feeds, ["waveform", SPECTRUM])
    sd.convert_to_placeholders(FEATURES)
    resumed = sd.output(feeds | {FEATURES: features})["waveform"]
    print(
        peak,
        np.abs(optimised - waveform).max(),
        np.abs(ours["waveform"] - waveform).max(),
        np.abs(resumed - waveform).max(),
        np.abs(ours[SPECTRUM] - spectrum).max(),
        spectral_distance(optimised, waveform),
        spectral_distance(ours["waveform"], waveform),
    )
    assert np.abs(optimised - waveform).max() > 0.02 * peak
    np.testing.assert_allclose(ours[SPECTRUM], spectrum, rtol=0, atol=0.01 * np.abs(spectrum).max(), strict=True)
    np.testing.assert_allclose(resumed, waveform, rtol=0, atol=1e-3 * peak, strict=True)
    assert spectral_distance(ours["waveform"], waveform) < 2 * spectral_distance(optimised, waveform)


def test_minilm_as_onnxruntime_fuses_it(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)
    assert "com.microsoft" in {node.domain for node in onnx.load(path).graph.node}
    assert trainable(matches(path, [padded(1, 8), padded(3, 41)], 2e-5)) == 22_565_376
