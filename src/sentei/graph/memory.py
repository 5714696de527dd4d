"""Lays a program's scratch buffers out in one block. Buffers that are never live at once share their bytes."""

from collections.abc import Iterable, Sequence

from sentei.codegen.index import Expr, Index, maximum, round_up, symbol, typical
from sentei.codegen.ir import Buffer, Function, Let


def plan_memory(steps: Sequence[Function], alignment: int) -> tuple[list[Let], dict[Buffer, Index], Index]:
    """The `lets`, `offsets` and `scratch_bytes` of a `Program`.

    Buffers are placed at typical sizes, largest first, each in the lowest gap. That fixes who lies above whom; the
    offsets then follow for any sizes.
    """
    lives: dict[Buffer, range] = {}
    for time, step in enumerate(steps):
        for buffer in (array.buffer for array in step.parameters):
            if buffer is not None and buffer.role == "scratch":
                lives[buffer] = range(lives[buffer].start if buffer in lives else time, time + 1)
    alignment = max([alignment, *(buffer.dtype.itemsize for buffer in lives)])
    sizes = {buffer: round_up(buffer.size * buffer.dtype.itemsize, alignment) for buffer in lives}
    live_at: list[list[Buffer]] = [[] for _ in steps]
    for buffer, life in lives.items():
        for time in life:
            live_at[time].append(buffer)
    rivals = {
        buffer: dict.fromkeys(other for time in life for other in live_at[time]) for buffer, life in lives.items()
    }

    usual = {buffer: max(1, typical(size)) for buffer, size in sizes.items()}
    starts: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -usual[buffer]):
        start = 0
        for other in sorted(filter(starts.__contains__, rivals[buffer]), key=starts.__getitem__):
            if start + usual[buffer] > starts[other]:
                start = max(start, starts[other] + usual[other])
        starts[buffer] = start

    lets: list[Let] = []

    def highest(ends: Iterable[Index]) -> Index:
        top: Index = 0
        for end in dict.fromkeys(ends):
            higher = maximum(top, end)
            if isinstance(higher, Expr) and higher not in (top, end):
                lets.append(Let(f"scratch_end{len(lets)}", higher))
                higher = symbol(lets[-1].name)
            top = higher
        return top

    offsets: dict[Buffer, Index] = {}
    ends: dict[Buffer, Index] = {}
    for buffer in sorted(starts, key=starts.__getitem__):
        offsets[buffer] = highest(ends[other] for other in rivals[buffer] if other in ends)
        ends[buffer] = offsets[buffer] + sizes[buffer]
    return lets, offsets, highest(ends.values())
