"""Runs the notebooks, and stores their outputs in them: `python -m tools.notebooks [notebook ...]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent.parent / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
# What tells of this machine, and not of the notebook, is not worth storing.
_QUIET = {"SDJAX_PROGRESS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore:IProgress not found"}


def execute(notebook: nbformat.NotebookNode, **environment: str) -> nbformat.NotebookNode:
    """Run it in a new kernel of this Python, whatever kernels the user has installed. A cell that fails raises."""
    with tempfile.TemporaryDirectory() as folder:
        kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), kernel_name="python3")
        if os.name == "posix":  # no port is opened, and runs side by side cannot pick the same one
            kernel.transport, kernel.ip = "ipc", os.path.join(folder, "kernel")
        client = NotebookClient(notebook, kernel, timeout=900, startup_timeout=300, record_timing=False)
        client.coalesce_streams = True
        return client.execute(cwd=FOLDER, env=os.environ | {"IPYTHONDIR": folder} | environment, cleanup_kc=True)


def main() -> None:
    for path in [Path(each) for each in sys.argv[1:]] or NOTEBOOKS:
        print(path.name, flush=True)
        notebook = execute(nbformat.read(path, 4), **_QUIET)
        notebook.metadata.language_info = {"name": "python"}  # the rest differs from machine to machine
        nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
