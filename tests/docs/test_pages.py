"""The code in the README and the manual runs."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCKS = {
    path.relative_to(ROOT).as_posix(): blocks
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}


def run_alone(code):
    """In a process of its own, with JAX's default settings. It is forked from one that has only imported sdjax."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sdjax"])
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(exec, code, {"__name__": "__main__"}).result()


@pytest.mark.parametrize("page", BLOCKS)
def test_python_blocks_run(page, tmp_path):
    """Blocks that need a file of the reader's are marked `py`, and not `python`."""
    run_alone("\n".join([f"__import__('os').chdir({str(tmp_path)!r})", *BLOCKS[page]]))


def test_a_page_fails_if_it_leans_on_another_or_leaves_early():
    run_alone("import jax; assert jax.device_count() == 1; jax.config.update('jax_enable_x64', True)")
    run_alone("import jax; assert not jax.config.jax_enable_x64")
    for code, error in {"sdjax.SameDiff()": NameError, "assert False": AssertionError, "exit(0)": SystemExit}.items():
        with pytest.raises(error):
            run_alone(code)


def test_the_readme_lists_every_page_and_notebook():
    linked = set(re.findall(r"]\(([^)#]+)", (ROOT / "README.md").read_text("utf-8")))
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    assert {path.relative_to(ROOT).as_posix() for path in pages} <= linked
