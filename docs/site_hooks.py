"""For MkDocs: the README becomes the first page, and linked source files become pages too."""

import posixpath
import re
from pathlib import Path

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#]+)")
FLAG = re.compile(r"<pre.*?</pre>|<[^>]*>|(?<![\w-])(--[a-z][\w-]*)", re.S)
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
        content = f"---\nsearch: {{exclude: true}}\n---\n# {path}\n\n{code}\n"
        files.append(File.generated(config, page_of(path), content=content))


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri

    def relinked(match):
        return posixpath.relpath(page_of(target(match[1], here)), posixpath.dirname(here) or ".")

    return markdown if here.startswith("source/") else LINK.sub(relinked, markdown)


def on_page_content(html, **_):
    # GitHub needs a backslash before a bar in a table's code, and Python-Markdown would show it.
    html = re.sub(r"<td.*?</td>", lambda cell: cell[0].replace("\\|", "|"), html, flags=re.S)
    return FLAG.sub(lambda m: f'<span class="flag">{m[1]}</span>' if m[1] else m[0], html)


@event_priority(-100)  # After the search plugin.
def on_post_build(config):
    """A page that is opened from disk cannot fetch JSON, so the theme loads this script."""
    index = Path(config.site_dir, "search/search_index.json")
    index.with_suffix(".js").write_text(f"var __index = {index.read_text('utf-8')}", "utf-8")
