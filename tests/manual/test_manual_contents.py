import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_gallery_has_every_example():
    listed = re.findall(r"^- `(\w+\.py)`: ", (ROOT / "docs/gallery.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(script.name for script in ROOT.glob("examples/*.py"))
