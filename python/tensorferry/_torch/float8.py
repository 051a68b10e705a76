"""Recognising a float8 weight that is multiplied by its block scales, as transformers does it.

The library then decodes that weight, so it crosses the link as it is stored.
"""

import contextlib

import torch  # type: ignore[import-not-found, unused-ignore]

from .._casts import Reading
from .._errors import Error
from .recipes import RESHAPES, Computed, Recipe, Stored, stored_recipes

_aten = torch.ops.aten


def _stored_matrix(recipe: object) -> Stored | None:
    """The row-major matrix whose values the recipe has, in order and not rounded, if any."""
    dtypes = set()
    while isinstance(recipe, Computed) and recipe.operator in (*RESHAPES, _aten._to_copy.default):
        dtypes.add(recipe.like.dtype)
        recipe = recipe.args[0]
    if not isinstance(recipe, Stored) or recipe.reading.is_decoded:
        return None
    like = recipe.like
    wider = {torch.float16, torch.bfloat16} if like.dtype == torch.float8_e4m3fn else set()
    is_exact = dtypes <= {like.dtype, torch.float32, *wider}
    return recipe if is_exact and like.ndim == 2 and like.is_contiguous() else None


def _is_by_blocks(product: Computed, codes: Stored, scale: Stored) -> bool:
    """The sides of a block must be powers of two, or the library would guess another size."""
    if product.like.ndim != 5 or product.like.dtype != torch.float32:
        return False
    (rows, columns), (_, _, height, _, width) = scale.like.shape, product.like.shape
    return bool(
        product.args[0].like.shape == (1, rows, height, columns, width)
        and product.args[1].like.shape == (1, rows, 1, columns, 1)
        and codes.like.shape == (rows * height, columns * width)
        and height.bit_count() == width.bit_count() == 1
    )


def decoded_if_scaled(recipe: Computed) -> Recipe:
    """Gives a recipe with the same values."""
    if recipe.operator is not _aten.mul.Tensor:
        return recipe
    codes, scale = map(_stored_matrix, recipe.args)
    if not codes or not scale or codes.checkpoint is not scale.checkpoint:
        return recipe
    if codes.like.dtype != torch.float8_e4m3fn or not _is_by_blocks(recipe, codes, scale):
        return recipe
    checkpoint, name = codes.checkpoint, codes.reading.stored
    with contextlib.suppress(Error):  # the library does not know the scheme
        dtypes = checkpoint.plan_cast([name, scale.reading.stored], "float32")
        if dtypes == ["float32", None]:  # so that scale is the one that it would apply
            [values] = stored_recipes(checkpoint, {name: Reading(name, "float32", True)}).values()
            return Computed(recipe.like, _aten.view.default, (values, recipe.like.shape), {})
    return recipe
