"""The schedule for a quantile of long overlapping windows along one axis.

The elements up to the lower rank play in one tournament tree, which the largest wins, and the rest
in another, which the smallest wins. A step to the next window replays a few paths of the trees.
"""

from dataclasses import dataclass

from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import (
    I64,
    Number,
    Type,
    Value,
    ceil_div,
    clamp,
    compare,
    is_nan,
    maximum,
    minimum,
    select,
)
from poolkit._problem.axis import Length
from poolkit._rules.order import Ranking
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.elements import Looped

from .selection import selection

# Measured on Zen 5: an output costs about as much as so many of `selection`'s instructions.
_OUTPUT_COST = 250
_MIN_OVERLAP = 8
_LONGEST_WINDOW = 1 << 20
_LEAF_BITS = 32


class _Trees:
    """Two trees in which the larger word wins. A word is a key and its leaf's number, or 0.

    Tree 0 has the smaller elements. Tree 1 has the others, with their keys complemented.
    """

    def __init__(self, memory: Pointer, leaves: int, key_bits: int) -> None:
        self.memory, self.leaves, self.builder = memory, leaves, memory.base.builder
        self.key, self.word = Type("uint", key_bits), Type("uint", _word_bits(key_bits))
        self.complement = (1 << key_bits) - 1 << _LEAF_BITS

    def _node(self, tree: Number, node: Number) -> Pointer:
        return self.memory.step(tree, 2 * self.leaves * self.word.size).step(node, self.word.size)

    def clear(self) -> None:
        zero = self.builder.constant(self.word, 0)
        self.builder.loop(0, 4 * self.leaves, lambda node: self._node(0, node).store(zero))

    def _replay(self, tree: Number, node: Value, word: Value) -> None:
        self._node(tree, node).store(word)
        for _ in range(self.leaves.bit_length() - 1):
            word, node = maximum(word, self._node(tree, node ^ 1).load(self.word)), node >> 1
            self._node(tree, node).store(word)

    def _replay_until_settled(self, tree: Number, leaf: Value, word: Value) -> None:
        """The same for a leaf that seldom wins more than a round or two."""
        spare = Pointer.on_stack(self.builder, 32)
        nodes, words = spare, spare + 16

        def play() -> Value:
            node, word = nodes.load(I64), words.load(self.word)
            self._node(tree, node).store(word)
            winner = maximum(word, self._node(tree, node ^ 1).load(self.word))
            nodes.store(node >> 1)
            words.store(winner)
            changed = compare("ne", winner, self._node(tree, node >> 1).load(self.word))
            return changed & (node > 1)

        nodes.store(leaf)
        words.store(word)
        self.builder.repeat(play)

    def _leaf(self, position: Value) -> Value:
        return position.to(I64) & self.leaves - 1 | self.leaves

    def _top(self, tree: Number) -> Value:
        return self._node(tree, 1).load(self.word)

    def top_key(self, tree: int) -> Value:
        return ((self._top(tree) ^ tree * self.complement) >> _LEAF_BITS).to(self.key)

    def add(self, position: Value, key: Value) -> Value:
        """Enter an element, and give the tree that took it."""
        leaf = self._leaf(position)
        word = key.to(self.word) << _LEAF_BITS | leaf.to(self.word)
        larger = word > self._top(0)
        self._replay_until_settled(
            larger.to(I64), leaf, select(larger, word ^ self.complement, word)
        )
        return larger.to(I64)

    def remove(self, position: Value) -> Value:
        """Take an element out, and give the tree that had it."""
        leaf = self._leaf(position)
        tree = (self._node(1, leaf).load(self.word) > 0).to(I64)
        self._replay_until_settled(tree, leaf, self.builder.constant(self.word, 0))
        return tree

    def move_top(self, tree: Value) -> None:
        """Move a tree's winner to the other tree."""
        word = self._top(tree)
        leaf = word.to(I64) & (1 << _LEAF_BITS) - 1
        self._replay(tree, leaf, self.builder.constant(self.word, 0))
        # No key of the other tree beats it, so it wins every round there.
        for level in range(self.leaves.bit_length()):
            self._node(tree ^ 1, leaf >> level).store(word ^ self.complement)


def _word_bits(key_bits: int) -> int:
    return 64 if key_bits <= 32 else 128


class _Played(Looped):
    """A window whose elements are in the trees, `smaller` of them in the first."""

    def __init__(self, operands: Operands, at: list[Value], trees: _Trees, state: State) -> None:
        super().__init__(operands, at)
        count, self.smaller, nans = state
        self._trees, self.count = trees, count.to(self.counter)
        self.has_nan = nans > 0 if self.rule.dtype.is_float and not self.rule.skip_nan else False

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        trees, wanted = self._trees, minimum(lower.to(I64) + 1, self.count.to(I64))
        short = (wanted > self.smaller).to(I64)
        self.builder.loop(0, abs(wanted - self.smaller), lambda _: trees.move_top(short))
        self.smaller = wanted
        low, high = (self.rule.value(trees.top_key(tree)) for tree in range(2))
        return low, low if upper is lower else select(upper > lower, high, low)


@dataclass(frozen=True)
class Tournaments(CpuKernel):
    """A kernel that slides along `dim_index`, and starts afresh every `segment` outputs."""

    dim_index: int
    segment: Length
    leaves: int

    @property
    def grid(self) -> list[Number]:
        targets = self.stencil.dims[self.dim_index].targets
        return self.stencil.grid({self.dim_index: ceil_div(targets, self.segment)})

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        dims = range(len(self.stencil.dims))
        return self._summarise([self.segment if dim == self.dim_index else 1 for dim in dims], 1)

    @property
    def thread_bytes(self) -> Number:
        return 4 * self.leaves * _word_bits(8 * self.stencil.sources[0].size) // 8

    @property
    def cost(self) -> int:
        steps = self.stencil.targets * self.stencil.dims[self.dim_index].windows.stride
        return 4 * _OUTPUT_COST * steps

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        memory = self.thread_workspace(operands.frame, thread)
        trees = _Trees(memory, self.leaves, 8 * self.stencil.sources[0].size)
        loop_nest(operands.frame.builder, ranges, lambda at: self._slide(operands, trees, at))

    def _slide(self, operands: Operands, trees: _Trees, at: list[Value]) -> None:
        builder, dim = operands.frame.builder, self.dim_index
        axis, line = self.stencil.dims[dim].windows, Looped(operands, at)
        first, rule = at[dim] * self.segment, line.rule

        def change(sign: int, start: Value, stop: Value, state: State) -> State:
            """Add or remove elements. The state counts all, those in tree 0, and the NaNs."""

            def one(position: Value, state: State) -> State:
                element = line.read({dim: position})

                def play() -> State:
                    key = rule.key(element.value)
                    tree = trees.add(position, key) if sign > 0 else trees.remove(position)
                    nan = is_nan(element.value).to(I64) if rule.dtype.is_float else 0
                    return state[0] + sign, state[1] + (1 - tree) * sign, state[2] + nan * sign

                return builder.choose(rule.keeps(element), play, lambda: state)

            return builder.fold(start, stop, state, one)

        def step(output: Value, state: State) -> State:
            start, stop = (clamp(axis.start(output) + n, 0, axis.size) for n in (0, axis.window))
            counts = change(1, state[1], stop, change(-1, state[0], start, state[2:]))
            window = _Played(operands, [*at[:dim], output, *at[dim + 1 :]], trees, counts)
            window.store()
            return start, stop, counts[0], window.smaller, counts[2]

        trees.clear()
        start, zero = clamp(axis.start(first), 0, axis.size), builder.constant(I64, 0)
        end = minimum(first + self.segment, axis.out)
        builder.fold(first, end, (start, start, zero, zero, zero), step)


def why_not_sliding(stencil: Stencil) -> str | None:
    """Why a quantile cannot be kept up to date as its window moves along, if it cannot."""
    if not isinstance(stencil.rule, Ranking) or len(stencil.windowed) != 1:
        return "it is not a quantile along one axis"
    (dim,) = stencil.windowed
    axis = stencil.dims[dim].regular
    if not axis or axis.dilation > 1 or min(axis.overlap, axis.out) < _MIN_OVERLAP:
        return f"fewer than {_MIN_OVERLAP} undilated windows overlap"
    if stencil.has_border:
        return "it does not resolve a border"
    return None


def tournaments(stencil: Stencil, isa: Target) -> CpuKernel | str:
    if reason := why_not_sliding(stencil):
        return reason
    (dim,) = stencil.windowed
    axis = stencil.dims[dim].windows
    if axis.window > _LONGEST_WINDOW:
        return f"the window has more than {_LONGEST_WINDOW} taps"
    leaves = 1 << (axis.window - 1).bit_length()
    kernel = Tournaments(stencil, dim, max(8 * axis.overlap, 4096), leaves)
    return kernel if kernel.cost < selection(stencil, isa).cost else "`selection` is quicker"
