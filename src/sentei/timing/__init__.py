"""Times a call, beside the other runtimes that are installed."""

from sentei.timing.clock import race
from sentei.timing.peers import PEERS, Entrant, enter_peers, race_entrants

__all__ = ["PEERS", "Entrant", "enter_peers", "race", "race_entrants"]
