"""The Matplotlib style, figure creation and SVG rendering that all plots use. Matplotlib is imported lazily."""

import functools
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import InputError

DARK_GRAY = "#1f2933"
GRAY = "#6b7785"
LIGHT_GRAY = "#d5dae0"
# The palette starts with the colours of Okabe and Ito, which colour-blind readers can distinguish.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b52ab", "#8c564b", "#8a9a1b", "#37474f")
BLUE, RED, GREEN = PALETTE[:3]

_RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "text.color": DARK_GRAY,
    "text.parse_math": False,  # a node name may contain dollar signs
    "text.usetex": False,
    "figure.titlesize": 11,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.edgecolor": GRAY,
    "axes.labelcolor": DARK_GRAY,
    "axes.linewidth": 0.7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "xtick.labelcolor": DARK_GRAY,
    "ytick.labelcolor": DARK_GRAY,
    "legend.edgecolor": LIGHT_GRAY,
    "lines.markersize": 5,
    "svg.fonttype": "none",  # the browser's fonts cover more writing systems than Matplotlib's
    "svg.hashsalt": "distfactor",
}
_POINTS_PER_INCH = 72
_IMAGE_DPI = 130
_rc_params_lock = threading.RLock()  # Matplotlib's rcParams are global, so only one figure is drawn at a time


@contextmanager
def open_figure(figure: Any, width: float, height: float, title: str) -> Iterator[Any]:
    """Yield `figure` with `title` set and the style applied. None creates a figure of `width` × `height` inches."""
    with _apply_style():
        if figure is None:
            figure = _get_figure_class()(figsize=(width, height), dpi=110, layout="constrained", facecolor="white")
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
        yield figure


def render_svg(figure: Any) -> bytes:
    """Render `figure` as SVG. Its canvas and DPI are modified, so `figure` must not be used afterwards.

    `savefig` gives the same output, but draws the figure twice and measures each text again for the layout.
    """
    with _apply_style(), warnings.catch_warnings():
        from matplotlib.backends.backend_mixed import MixedModeRenderer
        from matplotlib.backends.backend_svg import RendererSVG

        warnings.filterwarnings("ignore", "Glyph .* missing from")
        stream = io.StringIO()
        width, height = figure.get_size_inches()
        empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        svg_renderer = RendererSVG(
            _POINTS_PER_INCH * width, _POINTS_PER_INCH * height, stream, image_dpi=_IMAGE_DPI, metadata=empty_metadata
        )
        # MixedModeRenderer records the DPI at construction, and restores it after each rasterised image.
        figure.set_dpi(_POINTS_PER_INCH)
        renderer = MixedModeRenderer(figure, width, height, _IMAGE_DPI, svg_renderer)
        figure.canvas.get_renderer = lambda: renderer
        figure.draw(renderer)
        renderer.finalize()
    return stream.getvalue().encode()


def get_color(index: int) -> str:
    """Return the colour of the zero-based group `index`, cycling through `PALETTE`."""
    return PALETTE[index % len(PALETTE)]


def format_integer_axis(axis: Any) -> None:
    """Give `axis` integer ticks with thousands separators."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_major_formatter("{x:,.0f}")


def format_log_axis(axis: Any) -> None:
    """Label the logarithmic `axis` with decimal numbers. The default labels need mathtext, which is disabled."""
    from matplotlib.ticker import LogLocator, NullLocator

    axis_min, axis_max = sorted(axis.get_view_interval())
    decade_count = np.log10(axis_max / axis_min)
    if decade_count > 2.5:
        locator = LogLocator(subs=(1,))
    elif decade_count > 0.8:
        locator = LogLocator(subs=(1, 2, 5))
    else:
        locator = LogLocator(subs="all")
    axis.set_major_locator(locator)
    axis.set_major_formatter(lambda value, _: f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.3g}")
    axis.set_minor_locator(NullLocator())


def check_result_type(result: Any, expected_types: Any, plot_name: str, method_names: str) -> None:
    """Raise `InputError` unless `result` has one of `expected_types`, which are the results of `method_names`."""
    if not isinstance(result, expected_types):
        raise InputError(f"plot.{plot_name} draws a result of {method_names}, not a {type(result).__name__}.")


@contextmanager
def _apply_style() -> Iterator[None]:
    """Apply `_RC_PARAMS` within the context, while holding `_rc_params_lock`."""
    with _rc_params_lock:
        import matplotlib

        with matplotlib.rc_context(_RC_PARAMS):
            yield


@functools.cache
def _get_figure_class() -> type:
    """Return the `Figure` subclass for new figures. It is defined here so that Matplotlib is imported lazily."""
    from matplotlib.figure import Figure

    class NotebookFigure(Figure):
        """A figure that a notebook displays without pyplot, which would retain a reference to every figure."""

        def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
            stream = io.BytesIO()
            self.savefig(stream, format="png", dpi=192)
            return stream.getvalue(), {"width": round(96 * self.get_figwidth())}

    return NotebookFigure
