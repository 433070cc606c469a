"""Tuning a language model, and saving it and its adapters."""

import json

import numpy as np
import onnx
import optax
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import sdjax
from sdjax.ir.errors import SaveError
from tests.generation.models import encoder_and_decoder, greedy, grouped, reference, stacked, write_tokenizer
from tests.runtime.decoding import decoder, session

ROWS = [[3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1]]
KEY = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"


def opened(model, **options):
    return sdjax.LanguageModel(sdjax.import_onnx(model), **options)


def losses(model, row):
    return -log_softmax(reference(model, row, 1)[0]["logits"][0], -1)[np.arange(len(row) - 1), row[1:]]


@pytest.mark.full
@pytest.mark.parametrize("model", [grouped, lambda: decoder(merged=True)], ids=["grouped", "merged"])
def test_the_loss_is_the_mean_over_the_learned_tokens(model):
    history = opened(model()).fit([ROWS[0], (ROWS[1], [8, 2])], updater=optax.sgd(0.1))
    expected = np.concatenate([losses(model(), ROWS[0]), losses(model(), ROWS[1] + [8, 2])[-2:]]).mean()
    assert history.loss_curve.mean_loss() == pytest.approx(expected, rel=1e-5)


@pytest.mark.full
def test_only_a_chats_answers_count(tmp_path):
    pytest.importorskip("jinja2")
    letters = write_tokenizer(tmp_path) + "$"
    lm = opened(grouped(), tokenizer=tmp_path)
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "bcde", strict=True)]
    each = losses(grouped(), [letters.index(letter) for letter in "u b$a c$u d$a e$"])
    assert lm.log_likelihood(chat) == pytest.approx(-each[[5, 6, 13, 14]].sum(), rel=1e-5)
    assert lm.log_likelihood(("u b", "<end>a")) == pytest.approx(-each[2:4].sum(), rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("bits", [None, 4])
def test_a_tuned_model_runs_in_onnx_runtime(bits, tmp_path):
    lm = opened(grouped(bits=bits))
    assert lm.generate(ROWS[0][:2], 6) != ROWS[0][2:]
    base = lm.graph["wqkv"].value
    lm.graph.add_lora("*_proj*", rank=8)
    lm.fit(ROWS, epochs=150, updater=optax.adam(2e-2))
    assert lm.generate(ROWS[0][:2], 6) == ROWS[0][2:]
    np.testing.assert_array_equal(lm.graph["wqkv"].value, base, strict=True)
    lm.save(tmp_path / "tuned")
    saved = onnx.load(tmp_path / "tuned" / "model.onnx")
    assert greedy(saved, ROWS[0][:2], 6) == ROWS[0][2:]
    assert -losses(saved, ROWS[0][::-1]).sum() == pytest.approx(lm.log_likelihood(ROWS[0][::-1]), rel=1e-4)
    assert any("lora" in each.name for each in saved.graph.initializer) == bool(bits)

    lm.save_adapter(tmp_path / "adapter")
    (other := opened(grouped(bits=bits))).load_adapter(tmp_path / "adapter")
    assert other.generate(ROWS[0][:2], 6) == ROWS[0][2:]


def test_a_model_is_not_saved_where_another_would_be_read_in_its_place(tmp_path):
    onnx.save(stacked(1), tmp_path / "decoder_model_merged.onnx")
    with pytest.raises(SaveError, match=r"decoder_model_merged\.onnx, which would be read in place of model\.onnx"):
        sdjax.LanguageModel(tmp_path).save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["decoder_model_merged.onnx"]


def test_a_decoder_is_not_saved_beside_another_models_encoder(tmp_path):
    onnx.save(stacked(1), source := tmp_path / "decoder_with_past_model.onnx")
    (folder := tmp_path / "old").mkdir()
    (folder / "encoder_model.onnx").touch()
    with pytest.raises(SaveError, match=r"has encoder_model\.onnx"):
        sdjax.LanguageModel(source).save(folder)


@pytest.mark.full
def test_adapters_after_several_layers_of_attention_are_saved(tmp_path):
    lm = opened(stacked(3))
    for name in lm.graph.add_lora("*qkv_proj*", rank=2):
        lm.graph[f"{name}/lora_b"].value = np.linspace(-0.1, 0.1, 128).reshape(2, 64)
    lm.save(tmp_path)
    expected = -losses(onnx.load(tmp_path / "model.onnx"), ROWS[0]).sum()
    assert lm.log_likelihood(ROWS[0]) == pytest.approx(expected, rel=1e-3)
    assert expected != pytest.approx(-losses(stacked(3), ROWS[0]).sum(), rel=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("adapted", [False, True])
def test_an_encoder_decoder_learns_pairs(adapted, tmp_path):
    encoder, model = encoder_and_decoder()
    onnx.save(encoder, tmp_path / "encoder_model.onnx")
    onnx.save(model, tmp_path / "decoder_with_past_model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"decoder_start_token_id": 4}))
    lm, pairs, expected = sdjax.LanguageModel(tmp_path), [(ROWS[0], [8, 2, 5]), (ROWS[1], [7])], []
    for source, target in pairs:
        mask = np.ones((1, len(source)), np.int64)
        crossed = session(encoder)({"input_ids": np.int64([source]), "attention_mask": mask})["present_cross"]
        feeds = {"past": np.zeros((1, 0, 8), np.float32), "past_cross": crossed, "encoder_attention_mask": mask}
        logits = session(model)(feeds | {"input_ids": np.int64([[4, *target[:-1]]])})["logits"][0]
        expected.append(log_softmax(logits, -1)[np.arange(len(target)), target].sum())
    np.testing.assert_allclose(lm.log_likelihood(pairs), expected, rtol=1e-4)
    if adapted:
        lm.graph.add_lora("head", rank=4)
    before = lm.encoder["wk"].value
    assert lm.fit(pairs, 200, updater=optax.adam(2e-2)).losses[0] == pytest.approx(-sum(expected) / 4, rel=1e-4)
    assert (lm.encoder["wk"].value == before).all() == adapted
    lm.save(tmp_path / "tuned")
    assert sdjax.LanguageModel(tmp_path / "tuned").generate(ROWS[0], 3) == lm.generate(ROWS[0], 3) == [8, 2, 5]
    with pytest.raises(sdjax.ArgumentError, match="source, target"):
        lm.fit(ROWS)


def write_adapter(folder, **config):
    rng = np.random.default_rng(0)
    arrays = {KEY.format(side): np.float32(rng.normal(size=shape)) for side, shape in (("A", (4, 32)), ("B", (32, 4)))}
    save_file(arrays, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 6, **config}))
    return arrays.values()


@pytest.mark.parametrize(
    ("config", "scale"), [({}, 1.5), ({"use_rslora": True}, 3), ({"alpha_pattern": {"o_proj": 2}}, 0.5)]
)
def test_pefts_layout_and_scale(config, scale, tmp_path):
    a, b = write_adapter(tmp_path, **config)
    lm = opened(grouped())
    before = lm.graph["wo"].value
    lm.load_adapter(tmp_path)
    lm.save_adapter(tmp_path / "again")
    np.testing.assert_array_equal(load_file(tmp_path / "again" / "adapter_model.safetensors")[KEY.format("B")], b)
    assert json.loads((tmp_path / "again" / "adapter_config.json").read_text())["lora_alpha"] == 4 * scale
    lm.graph.merge_lora()
    np.testing.assert_allclose(lm.graph["wo"].value, before + scale * (b @ a).T, atol=1e-5)


def test_mistakes(tmp_path):
    lm = opened(grouped())
    write_adapter(tmp_path, use_dora=True)
    with pytest.raises(sdjax.UnsupportedError, match="use_dora"):
        lm.load_adapter(tmp_path)
    with pytest.raises(sdjax.GraphError, match="no adapter"):
        lm.save_adapter(tmp_path)
    with pytest.raises(sdjax.ArgumentError, match="second token"):
        lm.fit([[1]])
    with pytest.raises(sdjax.OutOfRangeError, match="context length"):
        lm.fit([[1] * 65])
