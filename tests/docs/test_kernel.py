"""What a person sees in a real Jupyter kernel."""

import re

import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tools.notebooks import execute

LOSS = "loss = sd.loss.mean_squared_error(y, x * w)"
CELL_ID = "get_ipython().parent_header['metadata']['cellId'] = 'abc'"  # as JupyterLab sends, and nbclient does not
SLOWLY = """
import time, jax
from sdjax.runtime import progress
progress.DELAY = 0.05
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: time.sleep(0.5 * ("compile_dur" in event)))
sd.save(file := io.BytesIO(), format="onnx", outputs=x * w)
slow = {"Mul": lambda sd, node: time.sleep(0.5) or node.inputs[0] * node.inputs[1]}
"""
CELLS = {
    "start": """import io, numpy as np, sdjax
sd = sdjax.SameDiff()
x, y, w = sd.placeholder("x", (None,)), sd.placeholder("y", (None,)), sd.var("w", 1.0)""",
    "first loss": LOSS,
    "again": LOSS,
    "after that": "sd.loss_variables == [loss.name]",
    "another cell": "loss = sd.loss.huber_loss(y, x * w)",
    "replaced": f"{LOSS}\nsd.set_loss_variables(loss)",
    "marked twice": "loss.mark_as_loss();",
    "summed on purpose": "sd.set_loss_variables(loss, (w**2).mark_as_loss())",
    "two in one cell": f"sd.set_loss_variables([])\nfor _ in range(2):\n    {LOSS}",
    "with an id": f"sd.set_loss_variables([])\n{CELL_ID}\n{LOSS}",
    "edited": f"{CELL_ID}\nloss = sd.loss.huber_loss(y, x * w)\nsd.loss_variables == [loss.name]",
    "taken": "try:\n    sd.var('w', 2.0)\nexcept sdjax.GraphError as error:\n    print(error)",
    "bar": """sd.training_config = sdjax.TrainingConfig(sdjax.train.Sgd(0.01), features="x", labels="y")
data = [(np.ones(2), np.zeros(2))] * 3
history = sd.fit(data, epochs=2, listeners=sdjax.listeners.ProgressBarListener())""",
    "slowly": SLOWLY,
    "compiling": "_ = (x + 1).eval({'x': [1]})",
    "loading": "_ = sdjax.load(file.getvalue(), overrides=slow)",
}


@pytest.mark.full
def test_a_session():
    """It is one test, so that workers do not each start the kernel."""
    notebook = execute(new_notebook(cells=[new_code_cell(code) for code in CELLS.values()]), SDJAX_PROGRESS="1")
    texts = ("".join(each.get("text") or each.data["text/plain"] for each in cell.outputs) for cell in notebook.cells)
    printed = dict(zip(CELLS, texts, strict=True))

    assert [name for name, text in printed.items() if "Warning" in text] == ["another cell"]
    assert printed["after that"] == printed["edited"] == "True"
    for part in ("the sum of 2 tensors", "sd.set_loss_variables(loss)", "built at In[5]:1:  loss = sd.loss.hub"):
        assert part in printed["another cell"]
    assert "built at In[1]:3:" in printed["taken"]
    assert re.findall(r"epoch (\d)/2: 100%.* 3/3 .*mean loss", printed["bar"]) == ["1", "2"]
    for activity in ("compiling", "loading"):
        assert re.search(rf"sdjax: {activity}.*, \d+ s, done\n$", printed[activity])
