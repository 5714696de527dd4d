"""The layout of C text: comments, long lists and identifiers."""

import re
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 120
INDENT = "    "
_KEYWORDS = """auto bool break case char const continue default do double else enum extern false float for goto if
inline int long register restrict return short signed sizeof static struct switch true typedef union unsigned void
volatile while"""


def comment(text: str, indent: str = "") -> str:
    """Any text as a comment that it cannot leave: no terminator, line splice, trigraph or control character remains."""
    paragraphs = [re.sub(r"[^ -~]|\\", "_", line) for line in text.split("\n")]
    safe = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line) for line in paragraphs]
    lines = [part for line in safe for part in textwrap.wrap(line, WIDTH - len(indent) - 6) or [""]]
    return f"{indent}/* " + f"\n{indent} * ".join(lines).replace(" * \n", " *\n") + " */"


def wrapped(head: str, items: Sequence[str], tail: str, indent: str = "") -> str:
    """A list of parameters or arguments, broken between items where it is too long for a line."""
    lines, hang = [indent + head], indent + 2 * INDENT
    for i, item in enumerate(items):
        item += "," if i < len(items) - 1 else tail
        if i and len(lines[-1]) + 1 + len(item) > WIDTH:
            lines.append(hang + item)
        else:
            lines[-1] += " " * bool(i) + item
    return "\n".join(lines) if items else indent + head + tail


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*taken, *_KEYWORDS.split()}
        self._next: dict[str, int] = {}

    def fresh(self, hint: str, *, numbered: bool = False) -> str:
        stem = hint + "_" * hint[-1].isdigit()
        name = "" if numbered else hint
        while not name or name in self.taken:
            number = self._next.get(stem, 0 if numbered else 2)
            self._next[stem], name = number + 1, f"{stem}{number}"
        self.taken.add(name)
        return name
