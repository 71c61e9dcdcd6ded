"""What all plots share: fonts, colours, and a file that appears whole."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import matplotlib
lazy from matplotlib.figure import Figure
lazy from matplotlib.font_manager import fontManager

from gptjax.files import MAKER, write_atomically

CHINESE_FONTS = "Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "SimHei"
STYLE = {
    "text.parse_math": False,  # A $ in a name is a $.
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


@contextlib.contextmanager
def figure_at(path: Path, inches: tuple[float, float], is_fitted: bool = True) -> Iterator[Figure]:
    """Fitting the parts around their labels takes as long as drawing them."""
    fonts = ["DejaVu Sans", *sorted({*CHINESE_FONTS} & {*fontManager.get_font_names()})]
    style: Any = STYLE | {"font.family": fonts}
    with matplotlib.rc_context(style):
        yield (figure := Figure(inches, layout="constrained" if is_fitted else None))
        content, kind = io.BytesIO(), path.suffix[1:].lower()
        figure.savefig(content, format=kind, dpi=110, metadata={"Creator": MAKER})
    write_atomically(path, content.getvalue())
