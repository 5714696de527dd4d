"""The methods that `shrink(method=...)` names. Each spends the session's budget and leaves its best trial there."""

from collections.abc import Callable

from sentei.shrinking.search import search
from sentei.shrinking.session import Session


def by_reconstruction(session: Session) -> None:
    search(session, session.problem.original, session.left)


METHODS: dict[str, Callable[[Session], None]] = {"auto": by_reconstruction, "reconstruct": by_reconstruction}
