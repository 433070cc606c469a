"""MiniLM in ONNX Runtime: fine-tuned with a new head and exported by sdjax, against the original file."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.timing import race, report
from examples import fine_tuning

SHAPES = [(1, 32), (16, 128)]


def main():
    original = onnxruntime.InferenceSession(fine_tuning.download("onnx/model.onnx"))
    for label, lora in (("LoRA", True), ("full", False)):
        sd = fine_tuning.classifier(lora=lora)
        fine_tuning.train(sd, epochs=1)
        with tempfile.TemporaryDirectory() as folder:
            sd.save(path := Path(folder) / "tuned.onnx")
            tuned = onnxruntime.InferenceSession(path)
        for shape in SHAPES:
            feeds = {
                "input_ids": np.random.default_rng(0).integers(0, 30522, shape),
                "attention_mask": np.ones(shape, np.int64),
                "token_type_ids": np.zeros(shape, np.int64),
            }
            np.testing.assert_allclose(tuned.run(None, feeds)[0], sd.output(feeds)["logits"], atol=1e-4)
            contestants = {
                "sdjax": lambda feeds=feeds, tuned=tuned: tuned.run(None, feeds),
                "the original file": lambda feeds=feeds: original.run(None, feeds),
            }
            report(f"MiniLM exported, {label}, {shape[0]}x{shape[1]}", race(contestants))
