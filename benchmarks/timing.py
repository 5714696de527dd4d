"""How every benchmark times calls and prints its table."""

from collections.abc import Iterable, Sequence

from sentei.timing import race

__all__ = ["micros", "print_header", "print_row", "race"]


def micros(seconds: float) -> str:
    value = seconds * 1e6
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def print_header(columns: Sequence[str]) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
