"""Counts the places that rules recognise, such as each LayerNorm, for the report."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.rewrite.outcome import Site
from circlepass.rewrite.patch import Patch
from circlepass.rewrite.region import Region


class SiteLog:
    def __init__(self, sites: list[Site]) -> None:
        """`sites` receives each site when it is first found."""
        self._sites = sites
        self._by_node: dict[Node, dict[str, Site]] = {}

    def found_by(self, patch: Patch, subgraph: int) -> Site | None:
        if patch.site is None:
            return None
        known = self._by_node.setdefault(patch.root, {})
        if patch.site not in known:
            known[patch.site] = Site(patch.site, subgraph, patch.root.output.name)
            self._sites.append(known[patch.site])
        return known[patch.site]

    def hand_on(self, region: Region) -> None:
        """A site stays one site through every rewrite of the operators that it is found by."""
        inherited = {k: s for node in region.nodes for k, s in self._by_node.get(node, {}).items()}
        if inherited:
            self._by_node.update({node: dict(inherited) for node in region.new_nodes})
