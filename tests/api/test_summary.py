import pytest

import sdjax
from tests.support import downloaded


def table(sd, **options):
    """The rows below the headings, and the totals."""
    text = sd.summary(**options)
    assert max(map(len, text.splitlines())) <= 100 and ("depth" in options or len(text.splitlines()) <= 60)
    _, rows, totals = text.split("\n\n")
    return [" ".join(row.split()) for row in rows.splitlines()[1:]], totals


def test_layers_have_shapes_parameters_and_what_is_trainable():
    sd = sdjax.SameDiff()
    h = sd.layers.conv2d(sd.placeholder("images", (None, 8, 8, 1)), 16, 3, activation="relu")
    h = sd.layers.batch_norm(h).mean((1, 2))
    sd.layers.dense(h, 10, name="logits")
    sd.layers.dense(h, 10, share="logits")
    sd.freeze("conv2d")
    sd.add_lora("logits", rank=2)
    sd.var("spare", shape=(3,))
    rows, totals = table(sd)
    assert rows == [
        "images input (None, 8, 8, 1)",
        "conv2d conv2d (None, 8, 8, 16) 160 no",
        "batch_norm batch_norm (None, 8, 8, 16) 32 yes",
        "reduce_mean reduce_mean (None, 16)",
        "logits linear (None, 10) 222 62",
        "dense linear (None, 10) shared",
    ]
    assert totals.startswith("parameters: 417, of which 97 are trainable and 3 are not used") and totals.endswith(" 32")


def test_depth():
    sd = sdjax.SameDiff()
    sd.layers.transformer_block(sd.placeholder("x", (None, 3, 4)), 2, name="block")
    names = [[row.split()[0] for row in table(sd, depth=depth)[0]] for depth in (1, 2, 3)]
    assert names[:2] == [["x", "block"], ["x", "block", "attention_norm", "attention", "mlp_norm", "up", "down"]]
    assert names[2][4:8] == ["query", "key", "value", "output"] and table(sd) == table(sd, depth=3)
    with pytest.raises(sdjax.ArgumentError, match="depth"):
        sd.summary(depth=0)


@pytest.mark.parametrize("scope", ["", "a/b/", "\x1b" + "long" * 50 + "/", "deep/" * 40])
def test_a_long_graph_is_merged_into_runs_that_lose_no_parameter(scope):
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (2,))
    for n in range(101):
        x = x.mul(sd.var(f"w{n}", [1.0, 2.0]), name=f"{scope}step{n}/product")
    rows, totals = table(sd)
    assert totals == "parameters: 202, of which 202 are trainable" and "\x1b" not in sd.summary()
    if "deep" not in scope:
        assert sum(int(row.split()[-2]) for row in rows if row.startswith("step")) == 202


def test_an_empty_graph():
    assert table(sdjax.SameDiff()) == ([], "parameters: 0, of which 0 are trainable")


@pytest.mark.download
def test_minilm_has_the_parameters_of_bert_without_its_pooler():
    rows, totals = table(sdjax.load(downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))
    layer = 4 * 385 * 384 + 385 * 1536 + 1537 * 384 + 4 * 384
    assert totals.startswith(f"parameters: {(30522 + 512 + 2 + 2) * 384 + 6 * layer:,}, of")
    assert [row.split()[-2] for row in rows if row.startswith("layer.")] == [f"{layer:,}"] * 6


def test_what_the_config_freezes_is_not_trainable():
    sd = sdjax.SameDiff()
    sd.layers.dense(sd.layers.dense(sd.placeholder("x", (None, 3)), 2, name="base"), 1, name="head")
    sd.training_config = sdjax.TrainingConfig(sdjax.train.Sgd(), frozen="base")
    rows, totals = table(sd)
    assert rows[1:] == ["base linear (None, 2) 8 no", "head linear (None, 1) 3 yes"]
    assert totals == "parameters: 11, of which 3 are trainable" and "with 3 trainable" in sd.summary()
