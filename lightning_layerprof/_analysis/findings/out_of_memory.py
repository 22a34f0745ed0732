"""Says where a run ran out of memory, who held the memory, and what follows from the largest holder."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from ..._data.records import (
    BRACKETS,
    EXPANDABLE,
    RECOMPUTE,
    TRAIN,
    UNATTRIBUTED,
    VARIABLE,
    Holder,
    OutOfMemory,
    batch_length,
)
from ..._data.units import label, shapes, size
from ..analysis import Analysis
from ..plan import CannotPlanError, Planner
from .rules import Hit, run_rule

_LISTED = 3
_LONGER = 1.2  # Times the usual batch.
_STATE = ("parameters", "buffers", "gradients", "optimizer state")
_GATHERED_BY_TRAINER = ("all_preds", "preds_host")  # The variables of Hugging Face's evaluation loop.
_NO_GRAD = "A graph is being built in validation, where no backward pass frees it. Run it under torch.no_grad()."


@run_rule("out-of-memory")
def _out_of_memory(analysis: Analysis) -> Iterator[Hit]:
    if (report := analysis.whole.run.out_of_memory) is None:
        return
    batch = f", with a batch of {shapes(list(report.batch))}" if report.batch else ""
    if report.usual_batch and report.usual_batch != report.batch and report.batch:
        batch += f" where the usual one is {shapes(list(report.usual_batch))}"
    texts = [f"Out of memory {_whereabouts(report, bool(analysis.whole.timing.steps))}{batch}."]
    if report.holders:
        largest = ", ".join(
            f"{label(name)} ({size(nbytes)})" for name, nbytes in list(report.holders.items())[:_LISTED]
        )
        asked = f", and {size(report.requested)} more was asked for" if report.requested else ""
        texts.append(f"The largest holders were {largest}{asked}.")
    texts.append(_advice(analysis, report))
    is_fragmented = report.allocated and report.reserved and report.allocated < 0.8 * report.reserved
    if is_fragmented and EXPANDABLE not in analysis.whole.run.switched_on:
        used = f"Only {size(report.allocated or 0)} of the {size(report.reserved or 0)} reserved was in use"
        texts.append(f"{used}, so PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may help too.")
    yield Hit(BRACKETS[UNATTRIBUTED] if report.layer is None else report.layer, " ".join(texts), math.inf)


def _whereabouts(report: OutOfMemory, has_steps: bool) -> str:
    step = "step" if report.stage == TRAIN else f"{report.stage} batch"
    when = f"at {step} {report.step}" if report.step is not None else "between steps" if has_steps else "at the start"
    if report.layer is not None:
        return f"{when} in {label(report.layer)} ({report.phase})"
    return f"{when} in {report.phase}" if report.phase in ("backward", "optimizer") else f"{when} outside any layer"


def _advice(analysis: Analysis, report: OutOfMemory) -> str:
    census = analysis.whole.run.census
    holders = census.holders if census else ()
    variable = next((holder for holder in holders if holder.kind == VARIABLE), None)
    of_variable = variable.nbytes if variable else 0
    state = sum(report.by_kind.get(kind, 0) for kind in _STATE)
    # Appending to a tensor asks for a copy of it, which is no activation.
    asked = report.requested or 0
    activations = report.by_kind.get("activations", 0) + asked * (
        report.phase != "optimizer" and asked > 2 * of_variable
    )
    is_evaluation = report.stage != TRAIN or report.was_evaluating
    if variable and of_variable >= max(activations, state / (10 if analysis.whole.timing.steps else 2)):
        return _about_variable(variable, is_evaluation)
    if is_evaluation:
        if any(holder.name.startswith("activations of") for holder in holders):
            return _NO_GRAD
        return "Try a smaller batch there."
    if report.phase == "optimizer" and state >= activations:
        return (
            "The optimizer's state and its update do not fit beside the weights and gradients, so a smaller batch "
            "will not help. Try an optimizer with less state, such as Adafactor, or train fewer parameters."
        )
    if report.usual_batch and batch_length(report.batch) > _LONGER * batch_length(report.usual_batch):
        return "This batch is longer than the others, so limit the length of the examples, or batch fewer long ones."
    if holders and activations < state / 10:
        return (
            "The model's own state takes nearly all of it, so a smaller batch will hardly help. Train fewer parameters."
        )
    return _about_activations(analysis, report)


def _about_variable(holder: Holder, is_evaluation: bool) -> str:
    name = label(holder.name)
    if holder.name.startswith(_GATHERED_BY_TRAINER) and holder.place.startswith("trainer"):
        return (
            "The Trainer gathers the logits of the whole evaluation set. Reduce each batch's with "
            "preprocess_logits_for_metrics, or on a GPU move them to the host with eval_accumulation_steps."
        )
    if holder.graph_bytes < holder.nbytes / 2:
        return f"The tensors in {name} take the most. Clear it sooner, or keep less in it."
    return (
        _NO_GRAD
        if is_evaluation
        else f"{name} keeps autograd's graphs alive. Use .detach() or .item() on what goes into it."
    )


def _about_activations(analysis: Analysis, report: OutOfMemory) -> str:
    with contextlib.suppress(CannotPlanError):
        planner = Planner(analysis.whole)
        sampled, planned = planner.predict(None), planner.predict(None, planner.worthwhile())
        if planned.peak_bytes < 0.9 * sampled.peak_bytes:
            return (
                f"Try a smaller batch, or checkpoint {planner.names.in_words(planned.layers)}, which takes the sampled "
                f"peak from {size(sampled.peak_bytes)} to {size(planned.peak_bytes)}. `layerprof plan` finds what fits."
            )
        return "Try a smaller batch. `layerprof plan` finds what fits."
    is_checkpointed = report.phase == "recompute" or any(RECOMPUTE in each.work["phase"] for each in analysis.samples)
    advice = f"Activations fill the memory, so try a smaller batch{'' if is_checkpointed else ', or checkpointing'}."
    return f"{advice} estimate() finds what fits without running the model."
