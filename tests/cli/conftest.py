import json
import sys
from typing import NamedTuple

import pytest

from sentei.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """A user's mistake is one last line on stderr, with nothing on stdout."""
        assert (self.status, self.out) == (1, ""), self
        assert self.err.splitlines()[-1].startswith("error: ") and "Traceback" not in self.err
        return self.err.splitlines()[-1]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command):
        with pytest.raises(SystemExit) as end:
            main(command.split())
        return Outcome(end.value.code or 0, *capsys.readouterr())

    return run
