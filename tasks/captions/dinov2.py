"""DINOv2's small vision transformer (Oquab et al., arXiv 2304.07193), as a frozen encoder for Keras."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from common.errors import UserError
from common.frameworks import imagenet

WIDTH, HEADS, DEPTH, PATCH = 384, 6, 12, 14


def build(image_size: int, arrays: Mapping[str, np.ndarray]) -> tuple[Any, Any, Any]:
    """Returns the input of RGB values from 0 to 255, the class token, and the patches as (batch, side, side, width).

    `arrays` are timm's tensors.
    """
    side, rest = divmod(image_size, PATCH)
    if rest:
        raise UserError(
            f"DINOv2 cuts an image into squares of {PATCH}: make --image_size a multiple of that."
        )

    def dense(x: Any, name: str, factors: Any = 1.0) -> Any:
        kernel, bias = arrays[f"{name}.weight"].T * factors, arrays[f"{name}.bias"] * factors
        return _call(layers.Dense(len(bias)), x, [kernel, bias])

    def norm(x: Any, name: str) -> Any:
        return _call(
            layers.LayerNormalization(epsilon=1e-6), x, [arrays[f"{name}.weight"], arrays[f"{name}.bias"]]
        )

    pixels = keras.Input((image_size, image_size, 3))
    x = layers.Rescaling(1 / imagenet.STD, -imagenet.MEAN / imagenet.STD)(pixels)
    kernel = arrays["patch_embed.proj.weight"].transpose(2, 3, 1, 0)
    x = _call(layers.Conv2D(WIDTH, PATCH, PATCH), x, [kernel, arrays["patch_embed.proj.bias"]])
    x = layers.ZeroPadding1D((1, 0))(layers.Reshape((side * side, WIDTH))(x))  # room for the class token
    x = x + _class_token_and_positions(arrays, side)  # (batch, tokens, width)

    for block in (f"blocks.{number}" for number in range(DEPTH)):
        y = dense(norm(x, f"{block}.norm1"), f"{block}.attn.qkv")
        y = layers.Permute((2, 3, 1, 4))(layers.Reshape((-1, 3, HEADS, WIDTH // HEADS))(y))
        query, key, value = y[:, 0], y[:, 1], y[:, 2]  # each (batch, heads, tokens, width of a head)
        weights = ops.softmax(ops.matmul(query * (WIDTH // HEADS) ** -0.5, ops.swapaxes(key, 2, 3)))
        y = layers.Reshape((-1, WIDTH))(layers.Permute((2, 1, 3))(ops.matmul(weights, value)))
        x = x + dense(y, f"{block}.attn.proj", arrays[f"{block}.ls1.gamma"])
        y = ops.gelu(dense(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"), approximate=False)
        x = x + dense(y, f"{block}.mlp.fc2", arrays[f"{block}.ls2.gamma"])

    x = norm(x, "norm")
    return pixels, x[:, 0], layers.Reshape((side, side, WIDTH))(x[:, 1:])


def _call(layer: keras.Layer, x: Any, weights: list[np.ndarray]) -> Any:
    y = layer(x)
    layer.set_weights(weights)
    return y


def _class_token_and_positions(arrays: Mapping[str, np.ndarray], side: int) -> np.ndarray:
    """The position embeddings were learned for a larger image, and are resized as timm does."""
    first, grid = np.split(arrays["pos_embed"][0], [1])
    stored_side = round(len(grid) ** 0.5)
    grid = grid.reshape(stored_side, stored_side, WIDTH)
    grid = ops.convert_to_numpy(ops.image.resize(grid, (side, side), "bicubic", antialias=True))
    return np.concatenate([first + arrays["cls_token"][0], grid.reshape(-1, WIDTH)])[None]
