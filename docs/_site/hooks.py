"""Adds to the site what lies outside docs/: the README, the notebooks, and the files that pages link to.

Links are written for the repository, where the pages are read too, and are turned into the site's here.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[2]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
# Code is matched first, so that a subscript followed by a call is not taken for a link.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)]*)?\)", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(uri: str, content: str | bytes) -> None:
        files.append(File.generated(config, uri, content=content))

    linked: set[str] = set()
    for page in files.documentation_pages():
        page.content_string = relinked(page.content_string, f"docs/{page.src_uri}", linked)
    for name, uri in ROOT_PAGES.items():
        add(uri, relinked((ROOT / name).read_text(encoding="utf-8"), name, linked))
    add("style.css", Path(__file__).with_name("style.css").read_bytes())
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        name, (text, pictures) = f"notebooks/{path.name}", as_markdown(path)
        add(site_uri(name), relinked(text, name, linked))
        for picture, content in pictures.items():
            add(f"notebooks/{picture}", content)
    for name in sorted(linked):
        listing = f"````{Path(name).suffix[1:]}\n{(ROOT / name).read_text(encoding='utf-8')}\n````"
        add(site_uri(name), f"---\nsearch: {{exclude: true}}\n---\n# `{name}`\n\n{listing}\n")
    return files


def site_uri(name: str) -> str:
    """Where the site has the repository's file `name`."""
    if name in ROOT_PAGES:
        return ROOT_PAGES[name]
    if name.startswith(("docs/", "notebooks/")):
        return name.removeprefix("docs/").replace(".ipynb", ".md")
    return f"files/{name.lstrip('.')}.md"


def relinked(text: str, name: str, linked: set[str]) -> str:
    """The page `name` with the site's links. Those to source files are added to `linked`."""

    here = posixpath.dirname(site_uri(name)) or "."

    def replace(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(name), match["path"]))
        if site_uri(target).startswith("files/") and (ROOT / target).is_file():
            linked.add(target)
        return f"]({posixpath.relpath(site_uri(target), here)}{match['anchor'] or ''})"

    return CODE_OR_LINK.sub(replace, text)


def as_markdown(path: Path) -> tuple[str, dict[str, Any]]:
    """A notebook with its recorded outputs, and its pictures by name. Nothing is run."""
    text, resources = MarkdownExporter().from_notebook_node(nbformat.read(path, 4), {"unique_key": path.stem})
    return text, resources["outputs"]
