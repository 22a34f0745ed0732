"""Gives the kernels of a compiled graph to the layers that they came from."""

from __future__ import annotations

from collections import defaultdict

from .._data.records import BACKWARD, ESTIMATED_FLOPS, FORWARD, RECOMPUTE, UNKNOWN_READ, UNKNOWN_WRITTEN
from .._events import Alias, Call, CompiledCall, FusedKernel, Recording, Span
from .sites import Cell, Site, Sites


class CompiledGraphs:
    """Chooses the cells for one piece's kernels of compiled code."""

    def __init__(self, recording: Recording, sites: Sites) -> None:
        self._recording = recording
        self._sites = sites
        self._resolved: dict[tuple[int, int], list[Alias | None]] = {}
        self._graphs: dict[int, tuple[Site, list[Site]]] = {}  # Each one's caller, and the sites of its calls.
        self._callers: dict[int, Site] = {}
        self.latest_caller = sites.outside
        self.shared_cells: list[Cell] = []
        self.mapped: set[int] = set()  # The layers that called compiled code, by whether we saw into it.
        self.unmapped: set[int] = set()

    def cell_for(self, span: Span[FusedKernel], site: Site, phase: int) -> Cell:
        """Returns the cell that takes the time of one kernel call. `site` called the compiled function."""
        kernel = span.detail
        if kernel.callers is not None or id(kernel.calls) not in self._graphs:
            self.mapped.add(max(site.owner, 0))
            caller = self._enter_callers(kernel.callers or (), site, phase)
            self._graphs[id(kernel.calls)] = caller, self._enter_graph(kernel.calls, caller, phase)
        site, sites = self._graphs[id(kernel.calls)]
        self.latest_caller = site
        weights: dict[Cell, int] = defaultdict(int)
        for share in kernel.shares:
            owner = site if share.call < 0 else sites[share.call]
            cell = owner.cell(RECOMPUTE if share.recomputed else phase, span.name if kernel.generated else "")
            weights[cell] += share.weight
            if kernel.generated:
                cell.macs += share.macs
                cell.flops += 2 * share.macs + share.other_flops
                cell.flags |= ESTIMATED_FLOPS | UNKNOWN_READ | UNKNOWN_WRITTEN
        if not weights:
            return site.cell(phase, span.name if kernel.generated else "")
        largest = max(weights, key=weights.__getitem__)
        if not kernel.generated:
            return largest
        largest.calls += 1
        if len(weights) == 1:
            return largest
        whole = Cell(largest.site, largest.phase, span.name, largest.labels)
        whole.shares = list(weights.items())
        self.shared_cells.append(whole)
        return whole

    def _enter_callers(self, calls: tuple[Call, ...], site: Site, phase: int) -> Site:
        """Enters the layers in `calls`, and returns the innermost site.

        After a graph break, layers are called from compiled code and yet are not inlined.
        """
        for call in calls if phase != BACKWARD else ():
            if call.layer != site.owner:
                if id(call) not in self._callers:
                    counts = phase == FORWARD
                    self._callers[id(call)] = (
                        self._sites.enter(call, site) if counts else self._sites.latest(call.layer)
                    )
                site = self._callers[id(call)]
        return site

    def _enter_graph(self, calls: tuple[CompiledCall, ...], caller: Site, phase: int) -> list[Site]:
        key = (id(calls), caller.owner)
        if key not in self._resolved:
            self._resolved[key] = self._resolve(calls, max(caller.owner, 0))
        aliases = self._resolved[key]
        if None in aliases:
            self.unmapped.add(max(caller.owner, 0))
        sites: list[Site] = []
        for call, alias in zip(calls, aliases, strict=True):
            parent = caller if call.parent < 0 else sites[call.parent]
            if alias is None or alias.layer == parent.owner:
                sites.append(parent)
            elif phase == FORWARD and alias.has_row:
                sites.append(self._sites.enter(Call(alias.layer), parent))
            else:
                sites.append(self._sites.latest(alias.layer))
        return sites

    def _resolve(self, calls: tuple[CompiledCall, ...], caller: int) -> list[Alias | None]:
        """Returns the layer of each call in a graph, or None where it cannot be found.

        Paths start at a variable of the compiled function, and blocks that are alike share one graph.
        """
        by_variable = defaultdict(list)
        for call in calls:
            by_variable[call.variable].append(call)
        found: dict[CompiledCall, Alias] = {}
        for group in by_variable.values():
            found.update(self._locate(group, self._recording.model.layers[caller].name))
        return [found.get(call) for call in calls]

    def _locate(self, calls: list[CompiledCall], caller: str) -> dict[CompiledCall, Alias]:
        # The variable may be an object that holds the model, so leading parts of the paths may have to go.
        for skip in range(min(len(call.path.split(".")) for call in calls) + 1):
            if direct := self._match(calls, caller, skip):
                return direct
            matches = {
                base: match for base in self._recording.live.aliases if (match := self._match(calls, base, skip))
            }
            below = [match for base, match in matches.items() if base.startswith(f"{caller}.")]
            candidates = below or list(matches.values())
            if candidates:
                return candidates[0] if all(match == candidates[0] for match in candidates) else {}
        return {}

    def _match(self, calls: list[CompiledCall], base: str, skip: int) -> dict[CompiledCall, Alias]:
        found = {}
        for call in calls:
            alias = self._recording.live.aliases.get(".".join(filter(None, [base, *call.path.split(".")[skip:]])))
            if alias is None or alias.type != call.type:
                return {}
            found[call] = alias
        return found
