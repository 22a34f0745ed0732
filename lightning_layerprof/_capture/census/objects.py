"""Says what an object refers to, and under which name, without calling anything that its class defines."""

from __future__ import annotations

import gc
import types
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..lines import is_ours, is_users

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# These lead to all of the program, and to no tensor that their owner could be blamed for.
_OPAQUE = (type, types.ModuleType, types.CodeType, types.FrameType, types.TracebackType, weakref.ref)
_MOST_ITEMS = 2_000_000
_LONGEST_NAME = 100
_mro, _namespace, _name = (vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__name__"))

_SavedTensor: type = torch.autograd.SavedTensor  # type: ignore[attr-defined]


class Path(NamedTuple):
    """The way to an object, in the user's terms."""

    name: str
    place: str = ""
    is_final: bool = False  # What lies further on counts under this name, as do the items of a list.
    outermost_module: str = ""  # All of a model's weights count under this one name.
    is_in_graph: bool = False  # The way leads through a graph of autograd.

    def attribute(self, key: object) -> Path:
        """Returns the way to an attribute. Numbered layers share one."""
        if self.is_final or type(key) is not str or len(self.name) > _LONGEST_NAME:
            return self
        return Path(f"{self.name}.{'*' if key.isdigit() else key}", self.place, False, self.outermost_module)

    def item(self) -> Path:
        """Returns the way to any item. A key may be the user's data, so it is not shown."""
        return self if self.is_final else Path(f"{self.name}[...]", self.place, True)


def may_hold_tensors(value: object) -> bool:
    """Returns False for numbers, strings and the like."""
    return gc.is_tracked(value) or type(value) is _SavedTensor


class Layout(NamedTuple):
    """What is known of a class."""

    name: str
    is_tensor: bool
    is_opaque: bool
    container: Any  # The built-in container that it derives from, if any.
    own_dict: Any  # The built-in descriptor of an instance's `__dict__`, if any.
    slots: list[tuple[str, Any]]
    is_module: bool
    is_callback: bool
    wraps_container: bool
    shared: list[tuple[Any, Any]]  # The attributes of a user's class.


class Objects:
    """Looks into objects. It remembers the layout of each class for as long as it lives."""

    def __init__(self, files_of_modules: dict[str, str]) -> None:
        self._files = files_of_modules
        self._layouts: dict[int, Layout] = {}  # By id, as even hashing a class can run its metaclass's code.

    def layout(self, kind: type) -> Layout:
        """Returns the layout of a class."""
        layout = self._layouts.get(id(kind))
        if layout is None:
            layout = self._layouts[id(kind)] = self._layout_of(kind)
        return layout

    def attribute(self, value: object, name: str) -> Any:
        """Returns what an instance has stored under a name, or None."""
        own_dict = self.layout(type(value)).own_dict
        return own_dict and dict.get(own_dict.__get__(value), name)

    def referents(self, value: Any, layout: Layout, path: Path) -> Iterator[tuple[list[Any], Path]]:
        """Yields the objects that `value` refers to, in lists that share a path."""
        if layout.is_callback and not path.is_in_graph:
            path = Path(layout.name)
        if type(value) is _SavedTensor:  # A checkpoint's inputs.
            yield [getattr(value, "data", None)], path
        elif layout.container is not None:
            if layout.container.__len__(value) <= _MOST_ITEMS:
                yield gc.get_referents(value), path.item()
        elif type(value) is types.FunctionType:
            yield [*(value.__closure__ or ()), value.__defaults__], path
        elif layout.own_dict is not None or layout.slots:
            yield from self._attributes(value, layout, path)
        elif not layout.is_tensor:
            yield gc.get_referents(value), path

    def _attributes(self, value: Any, layout: Layout, path: Path) -> Iterator[tuple[list[Any], Path]]:
        if layout.is_module and not path.outermost_module:
            path = path._replace(outermost_module=path.name)
        attributes = list(dict.items(layout.own_dict.__get__(value))) if layout.own_dict else []
        for key, slot in layout.slots:
            try:
                attributes.append((key, slot.__get__(value)))
            except AttributeError:
                continue
        for key, item in (*attributes, *layout.shared):
            if not may_hold_tensors(item) or type(key) is not str:
                continue
            if layout.is_module and key == "_modules" and issubclass(type(item), dict):
                yield from (([child], path.attribute(name)) for name, child in list(dict.items(item)))
            elif layout.is_module and key in ("_parameters", "_buffers"):
                yield [item], Path(path.outermost_module, path.place, True)
            else:
                yield [item], path if layout.wraps_container else path.attribute(key)

    def _layout_of(self, kind: type) -> Layout:
        bases = _mro(kind)
        ancestors, namespaces = {id(base) for base in bases}, [dict(_namespace(base)) for base in bases]
        modules = [module if type(module := each.get("__module__")) is str else "" for each in namespaces]
        files = [self._files.get(module, "") for module in modules]
        members = [item for namespace in namespaces for item in namespace.items()]
        descriptors = (types.GetSetDescriptorType, types.MemberDescriptorType)
        is_builtin = [any(type(member) is each for each in descriptors) for _, member in members]
        own_dict = next(
            (it for (key, it), ok in zip(members, is_builtin, strict=True) if ok and key == "__dict__"), None
        )
        slots = [(key, it) for key, it in members if type(it) is types.MemberDescriptorType and key != "__dict__"]
        users = [each for each, file in zip(namespaces, files, strict=True) if file and is_users(file)]
        return Layout(
            name=_name(kind),
            is_tensor=id(torch.Tensor) in ancestors,
            is_opaque=not ancestors.isdisjoint(map(id, _OPAQUE)) or is_ours(files[0]),
            container=next((container for container in _CONTAINERS if id(container) in ancestors), None),
            own_dict=own_dict,
            slots=slots,
            is_module=id(nn.Module) in ancestors,
            is_callback=any(_name(base) in ("Callback", "TrainerCallback") for base in bases),
            wraps_container=id(UserDict) in ancestors or id(UserList) in ancestors,
            shared=[
                item for namespace in users for item in namespace.items() if type(item[1]) is not types.FunctionType
            ],
        )
