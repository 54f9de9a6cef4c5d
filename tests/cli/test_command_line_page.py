import re
from pathlib import Path

FILES = {
    "weather_csv": "day,sky\n1,wet\n2,dry\n3,dry\n4,wet\n5,wet\n",
    "ratings_csv": "from,A,B,D\nA,90,9,1\nB,10,80,10\n",
    "river_csv": "year,volume\n2001,1\n2002,3\n2003,2\n2004,5\n2005,4\n2006,7\n2007,5\n2008,8\n",
    "links_csv": "source,target\na,b\nb,c\n",
    "story_txt": "the cat sat on the mat",
}


def test_the_commands_on_the_page_run(ergode):
    page = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text(encoding="utf-8")
    lines = re.findall(r"^\$ ergode (.+)$", page, re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        assert ergode(line, **FILES).out
