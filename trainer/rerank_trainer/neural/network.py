"""The network: a shared encoder, attention across the list if wanted, and a linear head per task."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDTH_OF_AN_ATTENTION_HEAD = 16


class Shape(NamedTuple):
    n_inputs: int
    hidden: tuple[int, ...]
    n_heads: int
    attends: bool


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, widths = shape, (shape.n_inputs, *shape.hidden)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.attention = _ListAttention(widths[-1]) if shape.attends else None
        self.heads = nn.Linear(widths[-1], shape.n_heads)
        with torch.no_grad():  # heads that start alike let a task with few labels begin where the others are
            self.heads.weight[1:] = self.heads.weight[0]

    def forward(self, inputs: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Return [n_rows, n_heads]. The rows are lists of the given sizes, end to end, or else one list."""
        for layer in self.layers:
            inputs = layer(inputs).relu_()
        return self.heads(self.attention(inputs, sizes) if self.attention else inputs)

    def flatten(self) -> Tensor:
        """Make every parameter and gradient a view of one vector, so that a step is a few operations."""
        parameters = list(self.parameters())
        flat, sizes = (
            nn.utils.parameters_to_vector(parameters).detach(),
            [each.numel() for each in parameters],
        )
        flat.grad = gradient = torch.zeros_like(flat)
        for parameter, values, slopes in zip(
            parameters, flat.split(sizes), gradient.split(sizes), strict=True
        ):
            parameter.data, parameter.grad = values.view_as(parameter), slopes.view_as(parameter)
        return flat


class _ListAttention(nn.Module):
    """Has no notion of position, so a row's score does not depend on the order of its list."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.n_heads = max(width // _WIDTH_OF_AN_ATTENTION_HEAD, 1)
        inner = self.n_heads * _WIDTH_OF_AN_ATTENTION_HEAD
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * inner)
        self.join, self.back = nn.Linear(width + inner, width), nn.Linear(width, width)

    def forward(self, rows: Tensor, sizes: Sequence[int] | None) -> Tensor:
        projected = self.project(self.norm(rows))
        if sizes is None:
            context = self._attend(projected[None])
        else:  # neighbours of one length go together, and nothing is padded
            runs = [(len(list(run)), size) for size, run in itertools.groupby(sizes)]
            blocks = projected.split([count * size for count, size in runs])
            context = torch.cat(
                [self._attend(each.view(*run, -1)) for each, run in zip(blocks, runs, strict=True)]
            )
        return rows + self.back(functional.relu(self.join(torch.cat([rows, context], dim=1))))

    def _attend(self, lists: Tensor) -> Tensor:
        queries, keys, values = lists.unflatten(2, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return (
            functional.scaled_dot_product_attention(queries, keys, values)
            .transpose(1, 2)
            .flatten(2)
            .flatten(0, 1)
        )
