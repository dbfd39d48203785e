import re
import tomllib

from tests.conftest import ROOT


def test_make_oldest_pins_every_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    users = [each for name in extras.keys() - {"dev", "bench"} for each in extras[name]]
    floors = {
        re.sub(r"(\[\w+\])?>=([\d.]+).*", r"==\2", requirement)
        for requirement in project["dependencies"] + users
    }
    assert floors <= set((ROOT / "constraints-oldest.txt").read_text().splitlines())
