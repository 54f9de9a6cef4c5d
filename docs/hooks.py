"""What MkDocs makes while it builds the manual: the pictures, the gallery and the API reference."""

import ast
import contextlib
import inspect
import io
import re
import runpy
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from matplotlib import pyplot
from mkdocs.structure.files import File

import ergode

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
ILLUSTRATED = ("tutorial.md", "figures.md")
BLOCK = re.compile(r"^```python\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
GALLERY_LINE = re.compile(r"^- `(\w+)\.py`: (.*)$", re.MULTILINE)

Pictures = dict[str, bytes]


def on_files(files: Any, config: Any) -> Any:
    pyplot.switch_backend("agg")
    pictures: Pictures = {}
    for page in files.documentation_pages():
        if page.src_uri in ILLUSTRATED:
            page.content_string = illustrated(page.content_string, page.name, pictures)
        elif page.src_uri == "gallery.md":
            page.content_string = GALLERY_LINE.sub(lambda line: exhibit(line, pictures), page.content_string)
        elif page.src_uri == "reference.md":
            page.content_string += reference()
    for name, content in pictures.items():
        files.append(File.generated(config, name, content=content))
    return files


@contextlib.contextmanager
def empty_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield
    pyplot.close("all")


def _output(printed: io.StringIO) -> str:
    return f"\n```text\n{printed.getvalue().rstrip()}\n```\n" if printed.getvalue().strip() else ""


def illustrated(text: str, name: str, pictures: Pictures) -> str:
    """The page with what each block of code prints and draws beneath it."""
    namespace = {"__name__": "__main__"}

    def run(block: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block[1], namespace)
        shown = block[0] + _output(printed)
        for number in pyplot.get_fignums():
            pyplot.figure(number).savefig(content := io.BytesIO(), format="png", dpi=100)
            pictures[address := f"pictures/{name}-{len(pictures)}.png"] = content.getvalue()
            shown += f"\n![The figure that this code draws]({address})\n"
        pyplot.close("all")
        return shown

    with empty_folder():
        return BLOCK.sub(run, text)


def exhibit(line: re.Match[str], pictures: Pictures) -> str:
    """An example's description, pictures, output and source."""
    name, title = line.groups()
    script = EXAMPLES / f"{name}.py"
    source = script.read_text("utf-8")
    summary = (ast.get_docstring(ast.parse(source)) or "").split("\n\n")[0]
    shown = f"### {title}\n\n{summary}\n"
    with empty_folder(), mock.patch.object(sys, "argv", [str(script)]):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(script), run_name="__main__")
        for picture in sorted(Path().glob("*.png")):
            pictures[address := f"pictures/{picture.name}"] = picture.read_bytes()
            shown += f"\n![{title}]({address})\n"
    listing = textwrap.indent(f"```python\n{source}```\n{_output(printed)}", "    ")
    return f'{shown}\n??? example "examples/{name}.py, and its output"\n\n{listing}\n'


def reference() -> str:
    """Every public name, so that none can be forgotten."""
    members = {name: getattr(ergode, name) for name in ergode.__all__ if not name.startswith("_")}
    sections: dict[str, list[Any]] = {"Classes": [], "Functions": [], "Distributions": [], "Errors": []}
    for name, member in members.items():
        member = inspect.unwrap(member)
        if inspect.ismodule(member):
            sections[f"eg.{name}"] = [getattr(member, each) for each in member.__all__]
        elif not inspect.isclass(member):
            sections["Functions"].append(member)
        elif issubclass(member, ergode.Distribution):
            sections["Distributions"].append(member)
        else:
            sections["Errors" if issubclass(member, Exception) else "Classes"].append(member)
    return "".join(f"\n## {title}\n" + "".join(map(_entry, each)) for title, each in sections.items())


def _entry(member: Any) -> str:
    # All distributions have the methods of their base, which are listed once.
    is_family = inspect.isclass(member) and ergode.Distribution in member.__mro__[1:]
    options = "    options: {members: false, inherited_members: false}\n" * is_family
    return f"\n::: {member.__module__}.{member.__qualname__}\n{options}"
