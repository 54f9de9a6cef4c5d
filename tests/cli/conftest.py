import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from ergode import cli


@pytest.fixture
def ergode(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty folder, after writing the files given as name_ending=text."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0, **files):
        for name, text in files.items():
            Path(name.replace("_", ".")).write_text(text, encoding="utf-8")
        found = cli.run(shlex.split(line))
        out, err = capsys.readouterr()
        assert found == status, err
        if status in (1, 2):
            assert (out, err.splitlines()[-1][:7]) == ("", "error: ")
            assert all(each.startswith("warning: ") for each in err.splitlines()[:-1])
        fields = json.loads(out, parse_constant=pytest.fail) if "--json" in line and out else None
        return SimpleNamespace(out=out, err=err, json=fields)

    return run
