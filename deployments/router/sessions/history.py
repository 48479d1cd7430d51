"""One session's replies, as a tree: a node's base is the one whose tokens its prompt went on from.

A new prompt finds its place by what it is made of: messages, text or token ids. Each search is one
pass from the oldest node to the newest, and a node can match only if the one before it has.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from deployments.router.sessions.nodes import Entry, Node, trajectory
from deployments.router.sessions.transcript import KEY_CHARS, Transcript, digest
from rollgraph.arrays import Array
from rollgraph.types import Trajectory


class Readings(NamedTuple):
    """The messages that a reply may come back as."""

    reasoning_by_key: Mapping[str, str | None]  # the digest of what may come with each key
    reasoned: frozenset[str]  # the keys of those that have reasoning, or have left it out
    needs_reasoning: str | None  # a key that is an edit if it comes without the reasoning


class Reader(NamedTuple):
    """Reads replies under one request's tools."""

    setup: str  # as in a `Question`
    read: Callable[[Node], Readings]


class History:
    """Owns the nodes of one session. Only `add` changes them, and any thread may read them."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}  # oldest first; replaced whole, for the other threads
        self.image_urls: dict[str, str] = {}  # Each turn sends them again, and one copy is kept.
        self.tokens = 0
        self.image_bytes = 0
        self._retried: set[str] = set()
        self._followed: set[str] = set()  # the replies that some later turn has sent back
        self._extended: set[str] = set()  # those whose tokens are in a later node's trajectory
        # These two save work, and can be made again at any time.
        self.last_transcript = Transcript()
        self._readings: dict[str, tuple[str, Readings]] = {}  # each with its reader's setup

    def add(self, entry: Entry) -> None:
        for name in entry.images.keys() - self.image_urls.keys():
            self.image_urls[name] = entry.images[name]
            self.image_bytes += len(entry.images[name])
        self._retried.update(entry.retried)
        nodes = dict(self.nodes)
        for node in entry.nodes:
            if earlier := nodes.get(node.id):  # The last router stored it, and died unheard.
                self.tokens -= earlier.size
                self._readings.pop(node.id, None)
            nodes[node.id] = node
            self.tokens += node.size
            self._followed.update(turn.parent for turn in node.turns if turn.parent)
            self._extended.update(turn.id for turn in node.turns[:-1])
            if node.base:
                self._extended.add(node.base)
        self.nodes = nodes

    def is_followed(self, node: Node) -> bool:
        return node.id in self._followed

    def path(self, node: Node | None) -> list[Node]:
        """The nodes whose tokens, end to end, are the conversation up to the end of `node`."""
        path, nodes = [], self.nodes
        while node:
            path.append(node)
            node = nodes[node.base] if node.base else None
        return path[::-1]

    def ids(self, node: Node | None) -> Array:
        return np.concatenate([np.empty(0, np.int32), *(one.ids for one in self.path(node))])

    def trajectories(self) -> list[Trajectory]:
        """One for each leaf. A reply that was retried counts only if the chat went on from it."""
        hidden = self._extended | (self._retried - self._followed)
        leaves = (node for node in self.nodes.values() if node.id not in hidden)
        return [trajectory(self.path(leaf), self.image_urls) for leaf in leaves]

    def readings(self, node: Node, reader: Reader) -> Readings:
        known = self._readings.get(node.id)
        if not known or known[0] != reader.setup:
            known = self._readings[node.id] = reader.setup, reader.read(node)
        return known[1]

    def sent_back(self, chat: Transcript, reader: Reader) -> list[Node]:
        """The replies that are in `chat`, after the very messages that they answered."""
        found: dict[str, Node] = {}
        keys, reasoning = chat.keys, chat.reasoning
        for id, node in self.nodes.items():
            question = node.question
            if not question or (question.after and question.after not in found):
                continue
            if not keys.startswith(question.keys, question.start * KEY_CHARS):
                continue
            at = question.at
            allowed, _, needs_reasoning = self.readings(node, reader)
            key = chat.between(at, at + 1)
            if key not in allowed or (key == needs_reasoning and at not in reasoning):
                continue
            # Reasoning may be left out. Other reasoning in its place is an edit.
            known = question.reasoning | {at: allowed[key]}
            places = reasoning.keys() & range(question.start, at + 1) if reasoning else ()
            if all(reasoning[place] == known.get(place) for place in places):
                found[id] = node
        return list(found.values())

    def spelled_by(self, text: str, after: Node | None) -> dict[Node, int]:
        """The nodes after `after` that `text` begins with, and where in it each one ends."""
        nodes = self.nodes
        ends = {after.id if after else None: 0}
        for id, node in nodes.items():
            if (start := ends.get(node.base)) is None:
                continue
            for size, spelling in sorted(node.spellings.items()):
                if start + size <= len(text) and digest(text[start : start + size]) == spelling:
                    ends[id] = start + size
        return {nodes[id]: end for id, end in ends.items() if id and end}

    def begun_by(self, ids: Array) -> list[Node]:
        """The nodes whose whole conversations `ids` begin with."""
        found: dict[str, Node] = {}
        data = ids.tobytes()
        for id, node in self.nodes.items():
            offset = (node.end - len(node.ids)) * ids.itemsize
            if (not node.base or node.base in found) and data.startswith(node.ids.data, offset):
                found[id] = node
        return list(found.values())


Histories = Mapping[str, History]
"""By the names of their sessions."""
