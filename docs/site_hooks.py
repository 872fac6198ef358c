"""For MkDocs: the README becomes the first page, and linked source files become pages too."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#]+)")
MOVED = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}


def page_of(path):
    """Where a file of the repository is on the site."""
    return MOVED.get(path) or (path[5:] if path.startswith("docs/") else f"source/{path}.md")


def path_of(page):
    return next((path for path, moved in MOVED.items() if moved == page), f"docs/{page}")


def target(link, page):
    return posixpath.normpath(posixpath.join(posixpath.dirname(path_of(page)), link))


def on_files(files, config):
    for path, page in MOVED.items():
        files.append(File.generated(config, page, content=(ROOT / path).read_text("utf-8")))
    pages = files.documentation_pages()
    linked = {target(one, p.src_uri) for p in pages for one in LINK.findall(p.content_string)}
    for path in sorted(one for one in linked if page_of(one).startswith("source/")):
        code = f"````{Path(path).suffix[1:]}\n{(ROOT / path).read_text('utf-8')}````"
        files.append(File.generated(config, page_of(path), content=f"# {path}\n\n{code}\n"))


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri

    def relinked(match):
        return posixpath.relpath(page_of(target(match[1], here)), posixpath.dirname(here) or ".")

    return markdown if here.startswith("source/") else LINK.sub(relinked, markdown)
