"""Against `transformers`: tiny random models of many families, and published ones."""

import functools

import huggingface_hub  # noqa: F401 (it must read XDG_CACHE_HOME before a test changes that)
import numpy as np
import pytest

import sdjax
from sdjax.generation import conversion
from sdjax.generation.encoders import log_mel
from tests.generation.families import DECODERS, ENCODER_DECODERS, PROMPTS, greedy, tiny

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("family", [*DECODERS, *ENCODER_DECODERS])
def test_greedy_tokens(family):
    model = tiny(family)
    expected = [greedy(model, prompt, 20) for prompt in PROMPTS]
    assert sdjax.LanguageModel(model.train()).generate(PROMPTS, 20, stop=[]) == expected
    assert model.training


def test_longrope_has_its_original_context():
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    model = tiny("phi3", original_max_position_embeddings=64, rope_parameters=rope)
    expected, long = greedy(model, PROMPTS[1], 20), greedy(model, PROMPTS[1] * 2, 3)  # which switches the frequencies
    lm = sdjax.LanguageModel(model)
    assert (lm.generate(PROMPTS[1], 20, stop=[]), lm.context_length) == (expected, 64)
    assert greedy(model, PROMPTS[1] * 2, 3) == long


def test_safetensors_are_converted_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (model := tiny("gpt2")).save_pretrained(tmp_path / "model")
    sdjax.LanguageModel(tmp_path / "model")
    monkeypatch.delattr(conversion, "export")
    assert sdjax.LanguageModel(tmp_path / "model").generate(PROMPTS[0], 5, stop=[]) == greedy(model, PROMPTS[0], 5)


def test_whispers_features():
    from transformers import WhisperFeatureExtractor

    audio = np.float32(np.random.default_rng(0).normal(size=480_000) * np.sin(np.arange(480_000) / 5000))
    expected = WhisperFeatureExtractor()(audio, sampling_rate=16_000)["input_features"][0]
    np.testing.assert_allclose(log_mel(audio, 80), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "modules"), [("llama", ["q_proj", "v_proj"]), ("gpt2", ["c_attn"]), ("t5", ["q", "v"])]
)
def test_five_steps_end_at_pefts_adapters(family, modules, tmp_path):
    import optax
    import peft
    import torch

    made = functools.partial(tiny, family, initializer_factor=0.5)  # with T5's sharper attention, training is chaotic
    lm, rows = sdjax.LanguageModel(made()), [PROMPTS[1][:20], PROMPTS[1][20:40]]
    theirs = peft.get_peft_model(made(), peft.LoraConfig(r=4, lora_alpha=8, target_modules=modules)).eval()
    theirs.save_pretrained(tmp_path / "start")
    lm.load_adapter(tmp_path / "start")
    labels = [row[::-1][:9] for row in rows] if family == "t5" else rows
    lm.fit(list(zip(rows, labels, strict=True)) if family == "t5" else rows, epochs=5, updater=optax.sgd(0.01))
    lm.save_adapter(tmp_path / "end")
    optimizer = torch.optim.SGD([each for each in theirs.parameters() if each.requires_grad], 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        theirs(input_ids=torch.tensor(rows), labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
    ours = peft.PeftModel.from_pretrained(made(), tmp_path / "end")
    assert all(x.abs().max() > 1e-5 for name, x in ours.state_dict().items() if "lora_B" in name)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-6)


@pytest.mark.large
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"])
def test_published_models(name):
    import torch
    import transformers

    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model, tokenizer = kind.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)
    lm, text = sdjax.LanguageModel(f"hf://{name}"), "translate English to German: The house is wonderful."
    prompt = [{"role": "user", "content": text}] if tokenizer.chat_template else text
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(text, return_tensors="pt")
    new = model.generate(**ids, do_sample=False, max_new_tokens=24)[0, 1 if "t5" in name else ids.input_ids.shape[1] :]
    assert lm.generate(ids.input_ids.tolist(), 24) == [new.tolist()]
    assert lm.generate(prompt, 24) == tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.large
def test_whisper():
    import transformers

    name, time = "openai/whisper-tiny", np.arange(48_000) / 16_000
    audio = np.float32(np.sin(2 * np.pi * 220 * time * (1 + time)) * np.sin(6 * time) ** 2)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    features = transformers.WhisperFeatureExtractor()(audio, sampling_rate=16_000, return_tensors="pt").input_features
    lm = sdjax.LanguageModel(f"hf://{name}")
    for language in (None, "de"):
        new = model.generate(features, max_new_tokens=12, language=language, task="transcribe")[0]
        expected = transformers.AutoTokenizer.from_pretrained(name).decode(new, skip_special_tokens=True)
        assert expected and lm.generate(audio, 12, language=language) == expected


def test_an_embedding_that_both_halves_share_trains_as_one():
    import optax
    import torch

    model = tiny("t5", initializer_factor=0.5, dropout_rate=0.0)
    lm, source, target = sdjax.LanguageModel(model), [5, 9, 3, 7], [4, 9, 6]
    lm.fit([(source, target)], epochs=2, updater=optax.sgd(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.tensor([source]), labels=torch.tensor([target])).loss.backward()
        optimizer.step()
    expected = model.shared.weight.detach().numpy()
    for half in (lm.graph, lm.encoder):
        (table,) = (half[each.name].value for each in half.weights() if each.shape == expected.shape)
        np.testing.assert_allclose(table, expected, atol=1e-5)
