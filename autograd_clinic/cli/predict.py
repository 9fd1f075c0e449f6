"""`autograd-clinic predict`: whether a language model's training fits a card, and what would help."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from .._text import shorten, size_text, table_text
from .._torch.pretend import CannotPredict
from ..predict import Gpu, Prediction, predict_memory
from ..predict.gpus import find_gpu
from ..predict.language_models import BadConfig, Recipe, read_config
from ..predict.search import search
from ..render.prediction import figure, prediction_text, verdict
from ..render.text import wrap
from .errors import CommandError

_LORA_RANK = 16  # of the remedy
_CAUTION = (
    "Checkpointing and accumulation leave the gradients as they are. LoRA and another optimizer change what "
    "is learned, and 16-bit weights are safe only when frozen: small updates to them are lost in rounding."
)


def run(arguments: argparse.Namespace) -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    for name, least in ("batch", 1), ("tokens", 2), ("lora_rank", 0):
        if not least <= getattr(arguments, name) < 2**24:
            raise CommandError(f"--{name.replace('_', '-')} must be from {least} to {2**24 - 1:,}.")
    try:
        gpu, config = find_gpu(arguments.gpu), read_config(arguments.model)
    except (ValueError, OSError) as error:
        raise CommandError(str(error)) from error
    precision = arguments.precision or f"{_half_for(gpu)}-mixed"
    options = arguments.optimizer, arguments.lora_rank, arguments.checkpointing
    recipe = Recipe(config, arguments.batch, arguments.tokens, precision, *options)
    positions = getattr(config, "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < recipe.tokens:
        print(f"Note: the model was made for {positions:,} tokens at most.", file=sys.stderr)
    try:
        _report(recipe, gpu)
    except (BadConfig, CannotPredict) as error:
        raise CommandError(str(error)) from error
    except Exception as error:  # the model's own code, on a configuration that it cannot use
        raise CommandError(f"The model could not be run. {type(error).__name__}: {shorten(error)}") from error


def _report(recipe: Recipe, gpu: Gpu) -> None:
    @cache
    def predict(**changes: object) -> Prediction:
        return predict_memory(replace(recipe, **changes).build, gpu)  # type: ignore[arg-type]

    asked = predict(batch=recipe.batch)
    extras = [f"LoRA of rank {recipe.lora_rank}"] if recipe.lora_rank else []
    extras += ["checkpointing"] if recipe.checkpointing else []
    size = f"batch {recipe.batch:,} of {recipe.tokens:,} tokens"
    print(", ".join([recipe.config.model_type, size, recipe.precision, recipe.optimizer, *extras]))
    print(f"\n{prediction_text(asked)}\n", flush=True)
    largest = search(lambda batch: predict(batch=batch))[0] if asked.fits or predict(batch=1).fits else 0
    most = "at most " if asked.lower_bound else ""
    print(
        f"Largest batch, predicted: {f'{most}{largest:,}' if largest else '0, since not even 1 fits'}.\n",
        flush=True,
    )
    remedies = dict(_remedies(recipe, gpu))
    if len(remedies) > 1:
        remedies["all of these"] = {name: value for one in remedies.values() for name, value in one.items()}
    rows = [("remedy", "predicted peak", "saves", f"on the {gpu.name}")]
    for name, changes in remedies.items():
        one = predict(**changes)
        saving = asked.allocated_peak - one.allocated_peak
        rows.append(
            (
                name,
                figure(one, one.allocated_peak),
                size_text(saving) if saving > 0 else "nothing",
                verdict(one),
            )
        )
    print(table_text(rows) if remedies else wrap("Every remedy that this command knows is in use already."))
    print(f"\n{wrap(_CAUTION)}")


def _half_for(gpu: Gpu) -> str:
    return "bf16" if gpu.capability >= (8, 0) else "fp16"


def _remedies(recipe: Recipe, gpu: Gpu) -> Iterator[tuple[str, dict[str, object]]]:
    if recipe.precision not in ("bf16", "fp16"):
        yield f"--precision {_half_for(gpu)}", {"precision": _half_for(gpu)}
    if not recipe.checkpointing:
        yield "--checkpointing", {"checkpointing": True}
    if recipe.batch > 1:
        yield "micro-batches of 1, accumulated", {"batch": 1, "accumulates": True}
    if not recipe.lora_rank:
        yield f"--lora-rank {_LORA_RANK}", {"lora_rank": _LORA_RANK}
    if recipe.optimizer.startswith("adamw"):
        yield "--optimizer adafactor", {"optimizer": "adafactor"}
