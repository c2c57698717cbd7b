"""Figures for papers and slides. Each function returns one: `savefig` saves it, and a notebook shows it."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from vanilla_transformer.errors import UserError
from vanilla_transformer.plots.fonts import Lettering

Labels = Sequence[str] | None

CELL_INCHES = 0.3
NUMBERED_CELL_INCHES = 0.52
MAX_NUMBERED_COLUMNS = 16  # a larger matrix shows colours alone
MAX_PANEL_INCHES = 9
HEADS_IN_A_ROW = 4
BLUE, ORANGE, GREY = "#2166ac", "#d6604d", "#e6e6e6"


class NotebookFigure(Figure):
    """Made without pyplot, so it needs no display and is freed like any other object."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot_matrix(
    values: Any,
    rows: Labels = None,
    columns: Labels = None,
    *,
    title: str = "",
    cell_labels: Sequence[Sequence[str]] | None = None,
) -> Figure:
    """Any [rows, columns] tensor as colours. A small one shows its numbers too, or else `cell_labels`."""
    matrix = _array(values, "matrix", dimensions=2)
    if cell_labels is None and max(matrix.shape) <= MAX_NUMBERED_COLUMNS:
        cell_labels = [[f"{value:z.2f}" if np.isfinite(value) else "" for value in row] for row in matrix]
    cells = [label for row in cell_labels or () for label in row]
    lettering = Lettering([*_listed(rows), *_listed(columns), title, *cells])
    figure = _figure_for(matrix.shape, rows, columns, NUMBERED_CELL_INCHES if cells else CELL_INCHES)
    axes = figure.subplots()
    largest = np.abs(matrix[np.isfinite(matrix)]).max(initial=1e-12)
    colours = {"cmap": "RdBu", "vmin": -largest} if (matrix < 0).any() else {"cmap": "Blues", "vmin": 0}
    image = _draw(axes, matrix, rows, columns, lettering, vmax=largest, **colours)
    axes.set_title(lettering.spell(title), **lettering.style)
    if cell_labels is None:
        figure.colorbar(image, ax=axes)
    else:
        _write_in_cells(axes, cell_labels, np.abs(matrix) > 0.6 * largest, lettering)
    return figure


def plot_position_table(table: Any, tokens: Labels = None) -> Figure:
    """A [length, d_model] table of positional encodings, such as `sinusoidal_table(50, 128)`."""
    figure = plot_matrix(table, tokens, title="Positional encoding")
    figure.axes[0].set(xlabel="dimension", ylabel="position")
    return figure


def plot_mask(mask: Any, rows: Labels = None, columns: Labels = None, *, title: str = "") -> Figure:
    """A padding mask, [batch, length], or a causal one, [queries, keys]. 1 means "may attend"."""
    allowed = _array(mask, "mask", dimensions=2) != 0
    lettering = Lettering([*_listed(rows), *_listed(columns), title])
    figure = _figure_for(allowed.shape, rows, columns, CELL_INCHES)
    axes = figure.subplots()
    _draw(axes, allowed, rows, columns, lettering, cmap=ListedColormap([GREY, BLUE]), vmin=0, vmax=1)
    axes.set_title(lettering.spell(title), **lettering.style)
    if max(allowed.shape) * CELL_INCHES <= MAX_PANEL_INCHES:
        _write_in_cells(axes, allowed.astype(int).astype(str).tolist(), allowed, lettering)
    return figure


def plot_attention(weights: Any, queries: Labels = None, keys: Labels = None, *, title: str = "") -> Figure:
    """One layer's weights for one sentence, a panel for each head.

    `weights` is [1, heads, queries, keys] as the model returns it, or that without its first dimensions.
    `keys` default to `queries`, as in self-attention.
    """
    heads = _array(weights, "attention", dimensions=3)
    keys = queries if keys is None and heads.shape[1] == heads.shape[2] else keys
    lettering = Lettering([*_listed(queries), *_listed(keys), title])
    across = min(len(heads), HEADS_IN_A_ROW)
    down = math.ceil(len(heads) / across)
    figure = _figure_for(heads.shape[1:], queries, keys, 0.8 * CELL_INCHES, down, across)
    for index, head in enumerate(heads):
        axes = figure.add_subplot(down, across, index + 1)
        image = _draw(axes, head, queries, keys, lettering, cmap="Blues", vmin=0, vmax=heads.max())
        axes.tick_params(labelleft=index % across == 0, labelbottom=index + across >= len(heads))
        if len(heads) > 1:
            axes.set_title(f"head {index}", fontsize="medium")
    figure.colorbar(image, ax=figure.axes, label="attention weight")
    if title:
        figure.suptitle(lettering.spell(title), **lettering.style)
    return figure


def plot_learning_rate(d_model: int = 512, warmup_steps: int = 4000, steps: int = 100_000) -> Figure:
    """The paper's schedule (section 5.3, equation 3). `plot_training_curves` shows that of a real run."""
    if min(d_model, warmup_steps, steps) < 1:
        raise UserError("d_model, warmup_steps and steps must each be at least 1.")
    step = np.union1d(np.linspace(1, steps, 1000).round(), [min(warmup_steps, steps)])
    figure = NotebookFigure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(step, d_model**-0.5 * np.minimum(step**-0.5, step * warmup_steps**-1.5), color=BLUE)
    axes.set(title=f"d_model = {d_model}, {warmup_steps:,} warm-up steps", ylabel="learning rate", ylim=0)
    _style_curve(axes)
    return figure


def plot_training_curves(log_history: Sequence[Mapping[str, Any]]) -> Figure:
    """Loss, validation BLEU and learning rate from any Trainer's `state.log_history`, where it has them."""
    panels = {
        "loss": {"loss": "training", "eval_loss": "validation"},
        "BLEU": {"eval_bleu": "validation"},
        "learning rate": {"learning_rate": "training"},
    }
    logged = {key for entry in log_history for key in entry}
    panels = {name: curves for name, curves in panels.items() if name == "loss" or logged & curves.keys()}
    figure = NotebookFigure(figsize=(4 * len(panels), 3.2), layout="constrained")
    row = figure.subplots(1, len(panels), sharex=True, squeeze=False)[0]
    for axes, (name, curves) in zip(row, panels.items(), strict=True):
        for key, label in curves.items():
            if entries := [entry for entry in log_history if key in entry]:
                axes.plot(
                    [entry["step"] for entry in entries],
                    [float(entry[key]) for entry in entries],
                    label=label,
                    color=BLUE if label == "training" else ORANGE,
                    marker="." if label == "validation" or len(entries) == 1 else "",
                )
        if axes.lines and name != "learning rate":
            axes.legend(frameon=False)
        axes.set_title(name)
        _style_curve(axes)
    return figure


def _array(values: Any, name: str, dimensions: int) -> np.ndarray:
    """Any tensor, array or nested list, with leading dimensions of size 1 dropped or added to fit."""
    array = torch.as_tensor(values).detach().cpu().double().numpy()
    if array.size == 0 or math.prod(array.shape[:-dimensions]) != 1:
        raise UserError(
            f"Cannot draw a {name} of shape {list(array.shape)}: "
            f"give at most {dimensions} dimensions, none of them empty. From a batch, pick one with [0]."
        )
    return array.reshape(((1,) * dimensions + array.shape)[-dimensions:])


def _listed(labels: Labels) -> list[str]:
    return [] if labels is None else [str(label) for label in labels]


def _figure_for(
    shape: tuple[int, ...], rows: Labels, columns: Labels, cell: float, down: int = 1, across: int = 1
) -> Figure:
    """Room for each labelled row and column. A long side without labels is squeezed."""
    inches = []
    for size, labels, longest_unlabelled in zip(shape, (rows, columns), (3.5, 6), strict=True):
        if labels is not None and len(labels) != size:
            raise UserError(
                f"Got {len(labels)} labels for a side of {size} in a {list(shape)} map: give one each."
            )
        inches.append(min(size * cell, longest_unlabelled if labels is None else MAX_PANEL_INCHES))
    left, below = (0.075 * max(map(len, _listed(labels)), default=0) for labels in (rows, columns))
    size_in_inches = across * inches[1] + left + 1.3, down * (inches[0] + 0.3) + below + 0.6
    return NotebookFigure(figsize=size_in_inches, layout="constrained")


def _draw(
    axes: Axes, matrix: np.ndarray, rows: Labels, columns: Labels, lettering: Lettering, **colours: Any
) -> AxesImage:
    image = axes.imshow(matrix, aspect="auto", interpolation="nearest", **colours)
    for axis, labels in ((axes.yaxis, rows), (axes.xaxis, columns)):
        if labels is None:
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            continue
        spelled = [lettering.spell(label) for label in _listed(labels)]
        turned = axis is axes.xaxis and max(map(len, spelled)) > 1
        points = min(10, 0.8 * 72 * MAX_PANEL_INCHES / len(spelled))
        axis.set_ticks(range(len(spelled)), spelled, rotation=90 * turned, fontsize=points, **lettering.style)
    axes.tick_params(length=0)
    axes.spines[:].set_color(GREY)
    return image


def _write_in_cells(
    axes: Axes, labels: Sequence[Sequence[str]], dark: np.ndarray, lettering: Lettering
) -> None:
    style: dict[str, Any] = lettering.style | {"ha": "center", "va": "center", "fontsize": 9}
    for row, texts in enumerate(labels):
        for column, text in enumerate(texts):
            axes.text(
                column, row, lettering.spell(text), color="white" if dark[row, column] else "black", **style
            )


def _style_curve(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(color=GREY)
    axes.spines[["top", "right"]].set_visible(False)
