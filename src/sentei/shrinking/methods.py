"""The methods that `shrink(method=...)` names. Each spends the session's budget and leaves its best trial there."""

from collections.abc import Callable

from sentei.shrinking.collapse import Collapse
from sentei.shrinking.edit_trials import search_with_edits
from sentei.shrinking.search import search
from sentei.shrinking.session import Session


def by_reconstruction(session: Session) -> None:
    search(session, session.problem.original, session.left)


METHODS: dict[str, Callable[[Session], None]] = {
    "auto": search_with_edits,
    "collapse": Collapse(),
    "reconstruct": by_reconstruction,
}
