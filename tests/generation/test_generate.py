"""Generating token ids, against a plain ONNX Runtime loop."""

import json

import numpy as np
import onnx
import optax
import pytest
from scipy.special import log_softmax, softmax

import sdjax
from sdjax.generation import decoding
from sdjax.generation.sampling import Sampling, choose
from sdjax.lowering.decoders import bounded
from tests.generation import models
from tests.generation.models import CONTEXT, VOCABULARY, greedy, grouped, reference, simple
from tests.runtime.decoding import decode, decoder, session

full = pytest.mark.full
PROMPTS = [[3, 1, 4], [n * n % 11 for n in range(21)], [5]]
# Each position's share of a running sum, by one scale for all positions.
QUANTISED = """
    shape = Shape(past)
    p = Gather(shape, one)
    from = Unsqueeze(p, first)
    sums = CumSum(present, one)
    own = Slice(sums, from, far, second)
    codes, scale, zero_point = DynamicQuantizeLinear(own)
    attended = DequantizeLinear(codes, scale, zero_point)"""
# A causal mask that is written in place, as transformers 4 does it, for ONNX's own Attention.
SCATTERED = """
    shape = Shape(present)
    past_shape = Shape(past)
    total = Gather(shape, one)
    p = Gather(past_shape, one)
    columns = Range(zero, total, one)
    own = Range(p, total, one)
    rows = Unsqueeze(own, second)
    later = Greater(columns, rows)
    hidden = Where(later, least, none)
    by_key = Transpose(hidden)
    mask_shape = Shape(by_key)
    blank = ConstantOfShape(mask_shape)
    places = Unsqueeze(columns, second)
    written = ScatterND(blank, places, by_key)
    mask = Transpose(written)
    mixed = Attention<q_num_heads=2, kv_num_heads=2>(h, present, present, mask)
    oldest = Gather<axis=1>(present, first)
    attended = Add(mixed, oldest)"""


# Exporters write a branch for `if steps > 1`.
BRANCHED = (
    QUANTISED.split("sums")[0]
    + """
    new_shape = Shape(h)
    steps = Gather(new_shape, one)
    several = Greater(steps, one)
    attended = If(several) <
        then_branch = a () => (own) { sums = CumSum(present, one) own = Slice(sums, from, far, second) },
        else_branch = b () => (total) { total = ReduceSum(present, second) }>"""
)


# ALiBi as MPT has it: the end of a table, as long as the keys.
TABLE_END = """
    total = Shape<start=1, end=2>(present)
    from = Neg(total)
    ending = Slice(table, from, far, first)
    weighted = Mul(present, ending)
    sums = ReduceSum(weighted, second)
    attended = Add(h, sums)"""
# As `x[past:total] = h`. The coordinates follow from shapes, but they move with the cache's true length.
MOVING_BLOCK = """
    shape = Shape(present)
    past_shape = Shape(past)
    total = Gather(shape, one)
    p = Gather(past_shape, one)
    own = Range(p, total, one)
    places = Unsqueeze(own, second)
    rows = Squeeze(h, first)
    written = ScatterND(blank, places, rows)
    found = Gather(written, own)
    attended = Unsqueeze(found, first)"""
# The builder's prune_lm_head, transformers' logits_to_keep, and x[:, [-1]].
LAST_ONLY = [
    "row = Gather<axis=1>(state, minus) kept = Unsqueeze(row, second)",
    "kept = Slice(state, final, far, second)",
    "kept = Gather<axis=1>(state, final)",
]


def last_only(pick):
    """`grouped`, with logits for the last position only."""
    model = grouped()
    stored = {"minus": np.int64(-1), "final": np.int64([-1]), "far": np.int64([2**62])}
    ending = models.built(f"g () => () {{ {pick} logits = MatMul(kept, head) }}", {}, **stored).graph
    del model.graph.node[-1]
    model.graph.node.extend(ending.node)
    model.graph.initializer.extend(each for each in ending.initializer if each.name in stored)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    return model


def scattered():
    model = simple(SCATTERED, least=np.float32(-1e30), none=np.float32(0), first=np.int64([0]))
    model.opset_import[0].version = 23
    return model


MODELS = {
    "a scattered mask": scattered,
    "a block that moves": lambda: simple(MOVING_BLOCK, first=np.int64([0]), blank=np.zeros((1024, 8), "f4")),
    "a branch on the number of tokens": lambda: simple(BRANCHED, first=np.int64([0]), far=np.int64([2**62])),
    "fed positions": decoder,
    "positions from the cache's shape": lambda: decoder("shape"),
    "positions as floats": lambda: decoder("float"),
    "positions from the mask": lambda: decoder("mask"),
    "merged": lambda: decoder(merged=True),
    "grouped, with a window": lambda: grouped(window=5),
    "an open head size": lambda: grouped(features="kv_cache_dim"),
    "4 bits": lambda: grouped(bits=4),
    "8 bits": lambda: grouped(bits=8),
    "dynamic int8": lambda: simple(QUANTISED, first=np.int64([0]), far=np.int64([2**62])),
}


def opened(model):
    return sdjax.LanguageModel(sdjax.import_onnx(model))


@pytest.fixture(scope="module")
def lm():
    return opened(grouped())


@pytest.mark.full
@pytest.mark.parametrize("kind", [k if k == "fed positions" else pytest.param(k, marks=full) for k in MODELS])
def test_unequal_prompts_give_what_each_gives_alone(kind, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 8)
    model = MODELS[kind]()
    assert opened(model).generate(PROMPTS, 9) == [greedy(model, prompt, 9) for prompt in PROMPTS]


@full
def test_layers_that_are_alike_are_traced_once(monkeypatch):
    traced, rule = [], bounded._RULES["scaled_dot_product_attention"]
    monkeypatch.setitem(bounded._RULES, "scaled_dot_product_attention", lambda *x: traced.append(1) or rule(*x))
    model = models.stacked(8, windows=(-1, 3))
    text = PROMPTS[1]
    scores = log_softmax(reference(model, text, 1)[0]["logits"][0], -1)[np.arange(len(text) - 1), text[1:]]
    assert opened(model).log_likelihood(text) == pytest.approx(scores.sum(), rel=1e-3)
    assert len(traced) <= 4
    assert opened(model).generate(PROMPTS, 5) == [greedy(model, prompt, 5) for prompt in PROMPTS]


@full
@pytest.mark.parametrize("pick", LAST_ONLY)
def test_logits_of_the_last_position_are_not_those_of_the_padding(pick):
    lm, text = opened(last_only(pick)), PROMPTS[1]
    assert lm.generate(PROMPTS[0], 4) == greedy(last_only(pick), PROMPTS[0], 4)
    scores = log_softmax(reference(grouped(), text, 1)[0]["logits"][0], -1)[np.arange(len(text) - 1), text[1:]]
    assert lm.log_likelihood(text) == pytest.approx(scores.sum(), rel=1e-5)


@full
def test_a_windowed_cache(tmp_path):
    model = grouped(window=4)
    (node,) = (each for each in model.graph.node if each.op_type == "GroupQueryAttention")
    node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    past = {name: np.zeros((1, 1, 6, 16), np.float32) for name in ("past_key", "past_value")}
    sd, theirs, prompt = sdjax.import_onnx(model), session(model), PROMPTS[1][:9]

    def checked(feeds):
        found, expected, total = sd.output(feeds), theirs(feeds), feeds["attention_mask"].size
        np.testing.assert_allclose(found["logits"], expected["logits"], atol=1e-3)
        held = {9: 6, 10: 4, 11: 5}[total]  # later rows are unspecified
        np.testing.assert_allclose(found["present_key"][:, :, :held], expected["present_key"][:, :, :held], atol=1e-4)
        return expected

    tokens = [each["logits"][0, -1].argmax() for each in decode(checked, sd.inputs, [prompt], 3, past)]
    lm = sdjax.LanguageModel(sd)
    assert lm.generate(prompt, 3) == tokens
    lm.graph.add_lora("*qkv_proj*", rank=2)
    lm.fit([prompt], updater=optax.sgd(0.1))
    lm.save(tmp_path)
    logits = decode(session(tmp_path / "model.onnx"), sd.inputs, [prompt], 1, past)[0]["logits"][0]
    assert lm.log_likelihood(prompt) == pytest.approx(log_softmax(logits, -1)[range(8), prompt[1:]].sum(), rel=1e-4)


@full
def test_other_logits_for_one_position_are_refused():
    with pytest.raises(sdjax.UnsupportedError, match="not logits for each"):
        opened(last_only("kept = ReduceMean(state, second)")).generate(PROMPTS[0], 1)


@full
def test_a_slice_from_the_end_of_a_table():
    table = np.float32(np.random.default_rng(0).normal(size=(128, 8)))
    model = simple(TABLE_END, first=np.int64([0]), far=np.int64([2**62]), table=table)
    prompt = PROMPTS[1][:16]  # a whole chunk, since this model is not causal
    assert opened(model).generate(prompt, 9) == greedy(model, prompt, 9)


@full
def test_float16_scores_are_close():
    model, text = models.in_float16(grouped()), PROMPTS[1]
    logits = np.float32(reference(model, text, 1)[0]["logits"][0])
    expected = log_softmax(logits, -1)[np.arange(len(text) - 1), text[1:]].sum()
    assert opened(model).log_likelihood(text) == pytest.approx(expected, rel=1e-2)
    assert opened(model).generate(PROMPTS[0], 3) == greedy(model, PROMPTS[0], 3)


def test_a_model_without_a_cache_reads_everything_again():
    model, row = models.uncached(), [2, 7]
    for _ in range(5):
        row.append(int(session(model)({"input_ids": np.int64([row])})["logits"][0, -1].argmax()))
    assert opened(model).generate([[2, 7]], 5) == [row[2:]]


def test_one_prompt_streams_and_stops(lm):
    expected = greedy(grouped(), PROMPTS[0], 12)
    assert list(lm.stream(PROMPTS[0], 12)) == lm.generate(np.array(PROMPTS[0]), 12) == expected
    assert lm.generate([PROMPTS[0]], 12, stop=[expected[4]]) == [expected[: expected.index(expected[4]) + 1]]
    assert (lm.generate([PROMPTS[0]], 0), lm.generate([])) == ([[]], [])


def test_the_whole_context_can_be_used_and_no_more(lm):
    assert lm.context_length == CONTEXT
    assert lm.generate(PROMPTS[0]) == greedy(grouped(), PROMPTS[0], CONTEXT - 3)
    with pytest.raises(
        sdjax.OutOfRangeError, match="3 tokens and 62 new ones go past the model's context length of 64"
    ):
        lm.stream(PROMPTS[0], CONTEXT - 2)


@full
def test_a_long_text_takes_two_programs_that_update_the_cache_in_place():
    lm = opened(simple(QUANTISED.split("codes")[0] + "attended = Identity(own)", first=[0], far=[2**62]))
    with lm.graph.record_programs() as programs:
        assert len(lm.generate(list(range(20)) * 15, 2000)) == 2000
    assert len(programs) == 2
    for program in programs:
        assert "input_output_alias" in program.lowered.compile().as_text()
        shapes = [each.outvars[0].aval.shape for each in program.jaxpr.eqns if each.primitive.name == "dot_general"]
        assert all(np.prod(shape) == VOCABULARY for shape in shapes)  # the logits of one position


@full
@pytest.mark.parametrize("kind", ["positions from the cache's shape", "merged", "grouped, with a window"])
def test_log_likelihood(kind, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 8)
    model, expected = MODELS[kind](), []
    for text in PROMPTS:
        scores = log_softmax(reference(model, text, 1)[0]["logits"][0], -1)
        expected.append(scores[np.arange(len(text) - 1), text[1:]].sum())
    np.testing.assert_allclose(opened(model).log_likelihood(PROMPTS), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(None, None, 6), (3, None, 3), (None, 0.8, 4), (4, 0.8, 3), (99, 1e-9, 1)]
)
def test_sampling_follows_the_distribution(top_k, top_p, kept):
    logits, draws = np.float32([0.5, 2.0, -1.0, 1.5, 0.0, 1.0]), 20_000
    numbers = (each and np.float32(each) for each in (1.5, top_k, top_p))
    tokens = np.asarray(choose(np.tile(logits, (draws, 1)), Sampling(*numbers, np.uint32([0, 1]))))
    expected = softmax(np.where(logits >= np.sort(logits)[-kept], logits / 1.5, -np.inf))
    shares = np.bincount(tokens, minlength=6) / draws
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws)).all()


@full
def test_a_seed_repeats_a_sample_whose_rows_are_independent(lm):
    rows = lm.generate([[3, 1]] * 500, 2, temperature=3, seed=1)
    assert (
        rows == lm.generate([[3, 1]] * 500, 2, temperature=3, seed=1) != lm.generate([[3, 1]] * 500, 2, temperature=3)
    )
    expected = softmax(reference(grouped(), [3, 1], 1)[0]["logits"][0, -1] / 3)
    shares = np.bincount([row[0] for row in rows], minlength=VOCABULARY) / 500
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / 500) + 1 / 500).all()


@full
def test_the_repetition_penalty(lm):
    row = list(PROMPTS[0])
    for _ in range(8):
        logits = reference(grouped(), row, 1)[0]["logits"][0, -1]
        logits[row] = np.where(logits[row] < 0, logits[row] * 3, logits[row] / 3)
        row.append(int(logits.argmax()))
    assert lm.generate(PROMPTS[0], 8, repetition_penalty=3) == row[3:] != greedy(grouped(), PROMPTS[0], 8)


@full
def test_an_encoder_decoder_generates_and_is_saved(tmp_path):
    encoder, model = models.encoder_and_decoder()
    onnx.save(encoder, tmp_path / "encoder_model.onnx")
    onnx.save(model, tmp_path / "decoder_with_past_model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"decoder_start_token_id": 4}))
    expected = []
    for prompt in PROMPTS:
        mask, row = np.ones((1, len(prompt)), np.int64), [4]
        crossed = session(encoder)({"input_ids": np.int64([prompt]), "attention_mask": mask})["present_cross"]
        feeds = {"past": np.zeros((1, 0, 8), np.float32), "past_cross": crossed, "encoder_attention_mask": mask}
        for _ in range(6):
            results = session(model)(feeds | {"input_ids": np.int64([row[-1:]])})
            feeds["past"] = results["present"]
            row.append(int(results["logits"][0, -1].argmax()))
        expected.append(row[1:])
    sdjax.LanguageModel(tmp_path).save(tmp_path / "copy")
    assert sdjax.LanguageModel(tmp_path / "copy").generate(PROMPTS, 6) == expected


@full
def test_a_sliced_table_may_end_before_the_rounded_capacity():
    attend = (
        QUANTISED.split("codes")[0]
        + """
        both = Shape<start=1, end=2>(present)
        placed = Slice(table, from, both, first)
        attended = Add(own, placed)"""
    )
    table = np.float32(np.random.default_rng(0).normal(size=(20, 8)))
    model = simple(attend, first=np.int64([0]), far=np.int64([2**62]), table=table)
    assert opened(model).generate(PROMPTS[0], 17) == greedy(model, PROMPTS[0], 17)
    with pytest.raises(sdjax.SdjaxError):
        opened(model).generate(PROMPTS[0], 30)


def test_inputs_with_no_known_role_are_named():
    attend = "kinds = Gather(wte, token_type_ids) sum = Add(h, kinds) attended = Mul(sum, heat)"
    with pytest.raises(sdjax.UnsupportedError, match="what to feed 'token_type_ids', 'heat'"):
        opened(simple(attend, ", int64[batch_size, sequence_length] token_type_ids, float[1] heat"))


def test_an_op_that_would_mix_in_the_padding_is_refused():
    lm = opened(simple("mean = ReduceMean(present, second) attended = Add(h, mean)"))
    with pytest.raises(sdjax.UnsupportedError, match="reduce_mean 'mean' depends on the cache's length"):
        lm.generate([1], 2)


def test_logits_that_are_not_finite_give_no_token():
    with pytest.raises(sdjax.NonFiniteError):
        opened(simple("attended = Log(h)")).generate([1], 1)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[]], {}, "at least one token"),
        ([[VOCABULARY]], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([1.5], {}, "whole numbers"),
        (None, {}, "expected a text"),
        ("text", {}, "no tokenizer"),
        ([1], {"stop": "x"}, "no tokenizer"),
        ([1], {"stop": [""]}, "stop takes"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"max_new_tokens": 1.5}, "max_new_tokens"),
        ([1], {"language": "en"}, "no language"),
    ],
)
def test_mistakes(lm, prompts, options, message):
    with pytest.raises(sdjax.SdjaxError, match=message):
        lm.generate(prompts, **options)
