"""A notebook with its stored outputs, as a page."""

import html
import json
from typing import Any


def as_markdown(text: str) -> str:
    parts = []
    for cell in json.loads(text)["cells"]:
        source = "".join(cell["source"])
        parts.append(source if cell["cell_type"] == "markdown" else f"```python\n{source}\n```")
        parts += [f"<div>{_html(output)}</div>" for output in cell.get("outputs", ())]
    return "\n\n".join(parts) + "\n"


def _html(output: dict[str, Any]) -> str:
    data = {kind: "".join(lines) for kind, lines in output.get("data", {"text/plain": output.get("text")}).items()}
    if "image/png" in data:
        return f'<img alt="A plot" src="data:image/png;base64,{data["image/png"].strip()}">'
    return data.get("text/html") or f"<pre><code>{html.escape(data['text/plain'])}</code></pre>"
