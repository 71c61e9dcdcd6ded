"""The readings and the code that draws them, as one file."""

import json
from importlib import resources
from pathlib import Path

from gptjax.errors import require
from gptjax.files import MAKER, output_path, write_atomically
from gptjax.inspection.readings import most_tokens, readings
from gptjax.language_model import LanguageModel, Prompt, checked

SUFFIXES = ".html", ".htm"
MAX_CHARACTERS = 100_000


def inspect(lm: LanguageModel, prompt: Prompt, out: str | Path = "page.html") -> Path:
    """Write a page that follows a text, or a chat, through the model. It needs no network."""
    path, prompt, most = output_path(out, SUFFIXES), checked(prompt), most_tokens(lm)
    limit = f"and the page shows at most {most:,} of this model's. Shorten it."
    require(len(str(prompt)) <= MAX_CHARACTERS, f"The prompt has thousands of tokens, {limit}")
    ids = lm.prompt_ids(prompt)
    require(len(ids) <= most, f"The prompt has {len(ids):,} tokens, {limit}")
    # A page is made to be shared, so it does not say where on this machine the model lies.
    name = Path(lm.source.name).name if lm.source else "A GPT"
    data = json.dumps({"model": name, **readings(lm, ids)}, separators=(",", ":"))
    source = resources.files(__package__)
    parts = {
        "{maker}": MAKER,
        "{style}": (source / "page.css").read_text(encoding="utf-8"),
        "{script}": (source / "page.js").read_text(encoding="utf-8"),
        "{data}": data.replace("<", "\\u003c"),  # Last, and with no way to close its element.
    }
    page = (source / "page.html").read_text(encoding="utf-8")
    for mark, content in parts.items():
        page = page.replace(mark, content, 1)
    write_atomically(path, page.encode())
    return path
