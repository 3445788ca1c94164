"""The manual as a site: ``make docs``.

Pages link to each other and to the repository's files by relative path, so that they also read well in the
repository. The hooks here point those links into the site, and warn about any that is broken.
"""

import sys
from html import escape
from pathlib import Path
from urllib.parse import urlsplit

from docutils import nodes
from docutils.utils import get_source_line
from sphinx.util import logging

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

project = html_title = "queuety_celery"
extensions = ["sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False
html_copy_source = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

log = logging.getLogger(__name__)
linked_paths = set()


def page_for(app, path, anchor):
    """The site's page for a path in the repository, or None if the path or the anchor is not there."""
    docname = "changelog" if path == ROOT / "CHANGELOG.rst" else app.env.path2doc(path)
    if docname in app.env.found_docs:
        return docname if not anchor or anchor in app.env.get_doctree(docname).ids else None
    if anchor or not path.exists() or not path.is_relative_to(ROOT):
        return None
    linked_paths.add(path)
    return source_page(path)


def resolve_links(app, doctree, docname):
    for link in doctree.findall(nodes.reference):
        url = urlsplit(link.get("refuri", ""))
        if url.scheme or url.netloc or not url.path or link.get("internal"):
            continue
        # An included file's links start from its own folder.
        folder = Path(get_source_line(link)[0] or app.env.doc2path(docname)).parent
        if page := page_for(app, (folder / url.path).resolve(), url.fragment):
            anchor = f"#{url.fragment}" if url.fragment else ""
            link["refuri"], link["internal"] = app.builder.get_relative_uri(docname, page) + anchor, True
        else:
            log.warning("broken link: %s", link["refuri"], location=link)


def source_page(path):
    return f"source/{path.relative_to(ROOT).as_posix()}"


def source_pages(app):
    """A page for each linked file, and a list for each linked folder."""
    left = sorted(linked_paths)
    while left:
        path = left.pop()
        page, title = source_page(path), escape(path.relative_to(ROOT).as_posix())
        if path.is_dir():
            files = [
                file
                for file in sorted(path.rglob("*.py"))
                if not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
            left += files
            links = {app.builder.get_relative_uri(page, source_page(file)): file for file in files}
            items = (f'<li><a href="{url}">{file.relative_to(path)}</a></li>' for url, file in links.items())
            body = f"<ul>{''.join(items)}</ul>"
        else:
            language = {".py": "python", ".yml": "yaml", ".yaml": "yaml"}.get(path.suffix, "text")
            body = app.builder.highlighter.highlight_block(path.read_text(encoding="utf-8"), language)
        yield page, {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def setup(app):
    app.connect("doctree-resolved", resolve_links)
    app.connect("html-collect-pages", source_pages)
