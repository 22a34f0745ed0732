"""Makes Inductor's generated code say which layers each kernel call came from.

Before each call in the Python wrapper goes one line, which does nothing unless a sample has put a listener into the
wrapper's globals. The kernels are untouched. As the line is part of the source, the compile cache keeps it too.
"""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .modules import type_name
from .names import look_up
from .patches import FinishedCall, Patches

FEATURE = "compiled layers"
LISTENER = "_layerprof_listener_2"  # Part of the cache key: a change to what the line holds needs a new name.
_log = logging.getLogger(__name__)
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot")
_REDUCTIONS = ("sum", "mean", "var_mean", "amax", "amin", "max", "min", "prod", "any", "prepare_softmax_online")
_NO_ARITHMETIC = ("clone", "copy", "_to_copy", "convert_element_type")


def generated_modules() -> list[Any]:
    """Returns the Python wrapper modules that Inductor has loaded in this process."""
    codecache = sys.modules.get("torch._inductor.codecache")
    return [module for module in codecache.PyCodeCache.modules if "call" in vars(module)] if codecache else []


def annotate_new_code(patches: Patches) -> bool:
    """Patches Inductor to annotate the code that it generates from now on.

    Returns False if this torch lacks the hooks.
    """
    private = look_up(FEATURE)
    backends = (private.BaseScheduling, private.CppScheduling, private.TritonScheduling)
    if not all("codegen_comment" in vars(kind) for kind in (private.ExternKernel, *backends)):
        return False
    _annotate_after(patches, private.ExternKernel, "codegen_comment", _annotate_operator)
    for backend in backends:
        _annotate_after(patches, backend, "codegen_comment", _annotate_kernel)
    _annotate_after(patches, private.FxGraphHashDetails, "__init__", _extend_cache_key)
    return True


def _annotate_after(patches: Patches, kind: type, method: str, action: Callable[..., None]) -> None:
    def annotate(call: FinishedCall) -> None:
        try:
            if call.error is None:
                action(*call.args, **call.kwargs)
        except Exception:
            # The compilation matters more than our map of it.
            _log.debug("Could not annotate compiled code", exc_info=True)

    patches.wrap(kind, method, after=annotate)


def _extend_cache_key(details: Any, gm: Any, *_: Any, **__: Any) -> None:
    """Adds the layers' names to Inductor's cache key.

    Two models with one graph but other names must not share annotated code, nor may code without the lines.
    """
    graphs = [module for module in gm.modules() if isinstance(module, torch.fx.GraphModule)]
    stacks = [call[1:] for graph in graphs for node in graph.graph.nodes for call in _stack(node)]
    details.layerprof = repr((LISTENER, stacks))


def _stack(node: Any) -> Iterator[tuple[str, str, str, str]]:
    """Yields the calls that were open when `node` was traced, outermost first: key, variable, path and type."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    for key, (source, kind) in stack.items():
        name = type_name(kind) if isinstance(kind, type) else str(kind).rpartition(".")[2]
        if name not in ("OptimizedModule", "CheckpointWrapper", "DistributedDataParallel"):
            yield (key, *split_source(source), name)


def split_source(source: str) -> tuple[str, str]:
    """Splits Dynamo's source, such as `L['self']._modules['layers'][0].mlp`, into the variable and `layers.0.mlp`."""
    # A slice from the start keeps its items' numbers. Any other leaves a part that matches no layer.
    plain = re.sub(r"slice\((None|0), [^,]*, (None|1)\)|getattr\(", " ", source).split("@")[0]
    # Lightning compiles a bound `forward`, and Dynamo then finds the module again through that.
    plain = re.sub(r"\.\w+(\._torchdynamo\w*|\.__wrapped__)*\.__self__", "", plain)
    parts = re.findall(r"[^.\[\]'\"(), ]+", plain)
    wrappers = ("_modules", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join(parts[:2]), ".".join(part for part in parts[2:] if part not in wrappers)


@dataclass
class _Graph:
    """Tracks what has been written of one graph into one wrapper."""

    variable: str
    calls: dict[str, int] = field(default_factory=dict)
    counted: set[Any] = field(default_factory=set)  # A cheap node is inlined into every kernel that needs it.


def _annotate_operator(kernel: Any, *_: Any, **__: Any) -> None:
    # Its origins include the views and copies that feed it, which may be other layers' work.
    candidates = [node for node in (kernel.fx_node, kernel.origin_node, *kernel.origins) if node is not None]
    itself = [node for node in candidates if _op_name(node) == _op_name(kernel.op_overload) and node in kernel.origins]
    _write_line("", [_owner_of_product(node) for node in (itself or candidates)[:1]], generated=False)


def _owner_of_product(node: Any) -> Any:
    """Returns the node whose layer a matrix product belongs to.

    Inductor merges an addition into a product. The result has the addition's place in the model, or on torch 2.11 none.
    """
    if _op_name(node) != "addmm" or (_op_name(node.meta.get("original_aten")) == "addmm" and any(_stack(node))):
        return node
    weights = [argument for argument in node.args[1:] if _op_name(argument) == "permute" and any(_stack(argument))]
    return weights[-1] if weights else node


def _annotate_kernel(_backend: Any, node_schedule: Any, kernel_name: str | None = None) -> None:
    leaves = [leaf for node in node_schedule if hasattr(node, "node") for leaf in node.get_nodes()]
    nodes = [origin for leaf in leaves if leaf.node is not None for origin in leaf.node.origins]
    templates = {origin for leaf in leaves if leaf.is_template() for origin in leaf.node.origins}
    _write_line(kernel_name or "(generated kernel)", dict.fromkeys(nodes), generated=True, templates=templates)


def _write_line(name: str, nodes: Iterable[Any], generated: bool, templates: Iterable[Any] = ()) -> None:
    lowering = look_up(FEATURE).V.graph
    wrapper = lowering.wrapper_code
    if type(wrapper).__name__ not in ("PythonWrapperCodegen", "SubgraphPythonWrapperCodegen"):
        return
    graphs = vars(wrapper).setdefault("_layerprof_graphs", {})
    first = id(lowering) not in graphs
    if first:
        graphs[id(lowering)] = _write_calls(wrapper, lowering, f"_layerprof_calls_{len(graphs)}")
    graph = graphs[id(lowering)]
    shares: dict[tuple[int, bool], list[Any]] = {}
    for node in nodes:
        if node.op != "call_function" or (generated and getattr(node.target, "is_view", False)):
            continue
        keys = [call[0] for call in _stack(node)]
        recomputed = lowering.is_backward and node.meta.get("partitioner_tag") == "is_forward"
        share = shares.setdefault((graph.calls.get(keys[-1], -1) if keys else -1, recomputed), [0, 0, 0])
        elements, macs, flops = _work(node, node in templates)
        share[0] += max(elements, macs, key=_hint)
        if generated and node not in graph.counted:
            graph.counted.add(node)
            share[1:] = share[1] + macs, share[2] + flops
    listed = "".join(
        f"({call}, {max(1, _hint(weight))}, {recomputed}, {_source(macs)}, {_source(flops)}), "
        for (call, recomputed), (weight, macs, flops) in shares.items()
    )
    arguments = f"{name!r}, {generated}, {first}, lambda: ({graph.variable}, ({listed}))"
    wrapper.writeline(f"if {LISTENER!r} in globals(): {LISTENER}({arguments})")


def _write_calls(wrapper: Any, lowering: Any, variable: str) -> _Graph:
    graph = _Graph(variable)
    calls: list[tuple[object, ...]] = []
    for node in lowering.module.graph.nodes:
        parent = -1
        for key, *call in _stack(node) if node.op == "call_function" else ():
            if key not in graph.calls:
                graph.calls[key] = len(calls)
                calls.append((*call, parent))
            parent = graph.calls[key]
    wrapper.writeline(f"{variable} = {tuple(calls)!a}")
    return graph


def _op_name(node_or_op: Any) -> str:
    target = getattr(node_or_op, "target", node_or_op)
    return str(getattr(target, "__name__", "")).partition(".")[0]


def _value(node: Any) -> Any:
    value = getattr(node, "meta", {}).get("val")
    return value[0] if isinstance(value, list | tuple) and value else value


def _elements(node: Any) -> Any:
    """Returns the number of elements in a node's result.

    It is a symbolic expression if the graph has dynamic shapes. Arithmetic on those adds no guards.
    """
    value = _value(node)
    return _plain(value.numel()) if isinstance(value, torch.Tensor) else 0


def _plain(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _work(node: Any, in_template: bool) -> tuple[Any, Any, Any]:
    """Returns the elements that a node handles, its MACs and its other arithmetic."""
    name, elements = _op_name(node), _elements(node)
    if in_template and name in _PRODUCTS:
        return elements, elements * _plain(_value(node.args[-1]).shape[-2]), 0
    if in_template and name == "convolution":
        weight = _value(node.args[1])
        return elements, elements * _plain(weight.numel() // weight.shape[0]), 0
    if _op_name(node.meta.get("original_aten")) in _PRODUCTS:
        # A small product is decomposed into a multiplication and a sum.
        return elements, elements if name == "mul" else 0, 0
    if name in _REDUCTIONS:
        elements = _elements(node.args[0])
        return elements, 0, elements
    is_arithmetic = torch.Tag.pointwise in getattr(node.target, "tags", ()) and name not in _NO_ARITHMETIC
    return elements, 0, elements if is_arithmetic else 0


def _hint(size: Any) -> int:
    if isinstance(size, int):
        return size
    hints = look_up(FEATURE).V.graph.sizevars.backed_var_to_val
    return int(size.xreplace({symbol: hints.get(symbol, 128) for symbol in size.free_symbols}))


def _source(size: Any) -> str:
    if isinstance(size, int):
        return str(size)
    return f"int({look_up(FEATURE).pexpr(size)})"
