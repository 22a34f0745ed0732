"""The one list of torch's private names. Nothing is bound at import, so a change in torch costs one feature."""

from __future__ import annotations

import pkgutil
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch


class Feature(NamedTuple):
    """Something that needs private names of torch: what happens without it, and those names by their short form."""

    without_it: str
    names: dict[str, str]


def _in(module: str, names: str) -> dict[str, str]:
    return {name.rpartition(".")[2].strip("_"): f"{module}:{name}" for name in names.split()}


# Where a quantized layer keeps its weights. Only a scripted one is asked by these names, and may have none of them.
PACKED_ATTRIBUTES = ("_packed_params", "_packed_weight", "_packed_weight_ih", "_packed_weight_hh", "param")

CORE = "recording"
FEATURES = {
    CORE: Feature(
        "no step can be sampled",
        _in("torch._C", "_current_graph_task_id _autograd._get_sequence_nr _autograd._profiler_enabled")
        | _in("torch._C", "_profiler._RecordFunctionFast _profiler._TensorMetadata _profiler.RecordScope.USER_SCOPE")
        | _in("torch._C", "_profiler._EventType.Kineto _autograd._ProfilerResult.experimental_event_tree")
        | _in("torch._C", "_is_fwd_grad_enabled"),
    ),
    "light start": Feature(
        "samples cost more, and cuda_events=True cannot keep CUPTI off",
        _in("torch.autograd.profiler", "profile._prepare_trace profile._start_trace")
        | _in("torch._C", "_disabled_torch_function_impl"),
    ),
    "dropping events": Feature(
        "a sample that is given up may go on recording, and take much memory",
        _in("torch._C._autograd", "_disable_profiler_legacy _ProfilerDisableOptions _clear_callbacks")
        | _in("torch._C._autograd", "_profiler_enabled")
        | _in("torch.autograd.profiler", "profile._start_trace"),
    ),
    "other profilers": Feature(
        "another profiler that starts or warms up during a sample may lose its trace",
        _in("torch.autograd.profiler", "profile._prepare_trace profile._start_trace")
        | _in("torch.autograd.profiler", "_is_profiler_enabled KinetoStepTracker._step_dict"),
    ),
    "open ranges": Feature(
        "a step is recorded in one piece, and a sample that is given up goes on recording to the end of its step",
        _in("torch", "_C.DisableTorchFunctionSubclass ops.profiler._record_function_exit._RecordFunction"),
    ),
    "backward passes": Feature(
        "the size of a backward pass is not checked before it is recorded",
        _in("torch.autograd", "_engine_run_backward function.BackwardCFunction"),
    ),
    "graph capture": Feature("a sample can disturb the capture of a CUDA graph", {}),
    "own operators": Feature(
        "tensor statistics and the device's ceilings are unknown, and times include the cost of recording",
        _in("torch.utils._python_dispatch", "_disable_current_modes")
        | _in("torch._C", "DisableTorchFunction _functorch.is_functorch_wrapped_tensor"),
    ),
    "recomputation": Feature(
        "what checkpointing recomputes outside any layer counts as backward",
        _in("torch.utils.checkpoint", "_CheckpointFrame"),
    ),
    "custom operators": Feature(
        "a custom operator that torch dispatches in Python may have no row",
        _in("torch._library.custom_ops", "OPDEFS"),
    ),
    "transforms": Feature(
        "the temporaries of torch.func's transforms stay alive while a step is sampled",
        _in("torch._functorch.vmap", "_vmap_increment_nesting _vmap_decrement_nesting")
        | _in("torch._functorch.eager_transforms", "_grad_increment_nesting _grad_decrement_nesting")
        | _in("torch._functorch.eager_transforms", "_jvp_increment_nesting _jvp_decrement_nesting")
        | _in("torch._functorch.eager_transforms", "_func_increment_nesting _func_decrement_nesting")
        | _in("torch._C", "_vmapmode_increment_nesting _vmapmode_decrement_nesting"),
    ),
    "swapping": Feature(
        "torch.utils.swap_tensors raises in a sampled step",
        _in("torch._C", "_swap_tensor_impl"),
    ),
    "compiled code": Feature(
        "compiled code may be compiled again in a sampled step, and its layers are unknown",
        _in("torch._C", "_dynamo.eval_frame.set_eval_frame")
        | _in("torch._dynamo", "eval_frame.skip_code eval_frame._maybe_set_eval_frame")
        | _in("torch._dynamo", "callback_handler.start_callbacks"),
    ),
    "compiled layers": Feature(
        "the layers inside compiled code are unknown",
        _in("torch._inductor.ir", "ExternKernel")
        | _in("torch._inductor.scheduler", "BaseScheduling")
        | _in("torch._inductor.codegen.cpp", "CppScheduling")
        | _in("torch._inductor.codegen.triton", "TritonScheduling")
        | _in("torch._inductor.codegen.wrapper", "pexpr")
        | _in("torch._inductor.codecache", "FxGraphHashDetails")
        | _in("torch._inductor.virtualized", "V"),
    ),
    "census": Feature(
        "the holders of memory are unknown",
        _in("torch._C", "DisableTorchFunction _autograd._get_sequence_nr"),
    ),
    "fake tensors": Feature(
        "nothing can be estimated",
        _in("torch._subclasses.fake_tensor", "FakeTensor FakeTensorMode UnsupportedOperatorException")
        | _in("torch._subclasses.fake_tensor", "DataDependentOutputException DynamicOutputShapeException")
        | _in("torch.utils._python_dispatch", "TorchDispatchMode")
        | _in("torch._C", "_current_autograd_node _current_graph_task_id _autograd._get_sequence_nr"),
    ),
    "data waits": Feature(
        "a plain loop's wait for its DataLoader is unknown",
        _in("torch.utils.data.dataloader", "_BaseDataLoaderIter"),
    ),
    "ranks": Feature(
        "each rank keeps its samples to itself",
        _in("torch.distributed.distributed_c10d", "_get_default_store"),
    ),
    "copied inputs": Feature(
        "profile() hands the model its inputs themselves, not copies",
        _in("torch.utils._pytree", "tree_flatten tree_unflatten"),
    ),
}


class MissingNameError(AttributeError):
    """This version of torch lacks one of a feature's names."""


def look_up(feature: str) -> Any:
    """Returns a feature's names as attributes, each without its path and its underscores."""
    found = SimpleNamespace()
    for short, path in FEATURES[feature].names.items():
        try:
            setattr(found, short, pkgutil.resolve_name(path))
        except (AttributeError, ImportError) as error:
            raise MissingNameError(f"torch {torch.__version__} has no {path.replace(':', '.')}") from error
    return found


def note_on_failure(feature: str, error: Exception) -> str:
    """Returns the note for a feature that has failed, which says what the profile lacks because of it."""
    if isinstance(error, MissingNameError):
        return f"{error}, so {FEATURES[feature].without_it}."
    cause = f"{type(error).__name__}: {error}"
    return f"A private part of torch {torch.__version__} failed ({cause}), so {FEATURES[feature].without_it}."
