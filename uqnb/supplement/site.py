"""Render the supplement's pages, which need no script or network, and the LaTeX file that includes every result."""

import base64
import io
import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mistune
import pandas as pd
from jinja2 import Environment, PackageLoader, select_autoescape
from latex2mathml.converter import convert
from markupsafe import Markup
from nbformat import NotebookNode
from PIL import Image
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from .. import data, escape
from ..execution.build import ExecutedNotebook, get_output_metadata
from ..execution.papermill_runner import ANSI_ESCAPE, get_parameter_cells

CODE_FORMATTER = HtmlFormatter(style="friendly", nobackground=True)
RESULT_SUFFIXES = {"figure": ["pdf", "png"], "table": ["csv", "md", "tex"], "card": ["html", "md", "tex", "json"]}
MAX_UNWRAPPED_LENGTH = 24  # characters in a table cell
MAX_NARROW_COLUMNS = 3
PREVIEW_ROW_COUNT = 3


class MarkdownRenderer(mistune.HTMLRenderer):
    """A renderer for Markdown from the collection's `directory`. `page_names` maps source paths to pages in site/."""

    def __init__(self, directory: str, page_names: Mapping[str, str]) -> None:
        super().__init__(escape=False)
        self.directory, self.page_names = directory, page_names

    def render_markdown(self, text: str) -> Markup:
        text = re.sub(r"(?ms)^\$\$(?!\n)(.+?)\$\$$", r"$$\n\1\n$$", text)  # Jupyter reads this as display math too.
        return Markup(mistune.create_markdown(renderer=self, plugins=["table", "math"])(text))

    def sanitize_url(self, url: str) -> str:
        """Make the relative URL of a link or image start from site/, and lead to the source's page if it has one."""
        parts = urlsplit(url)
        if parts.path and not parts.scheme and not parts.netloc:
            target = posixpath.normpath(f"{self.directory}/{parts.path}")
            url = parts._replace(path=self.page_names.get(target, f"../{target}")).geturl()
        return super().sanitize_url(url)

    def heading(self, text: str, level: int, **attrs: Any) -> str:
        anchor = re.sub(r"[^\w -]", "", Markup(text).striptags().lower()).replace(" ", "-")
        if self.directory == "notebooks" and anchor in ("parameters", "records"):  # notebook.html has these ids.
            anchor += "-"
        return super().heading(text, level, id=anchor)

    def inline_math(self, text: str, display: str = "inline") -> str:
        """Convert LaTeX to MathML, with the space that TeX puts around a function's name."""
        mathml = convert(text, display=display)
        return re.sub(r"<mi>(ln|log|exp)</mi>", r'<mo lspace=".17em" rspace=".17em">\1</mo>', mathml)

    def block_math(self, text: str) -> str:
        return self.inline_math(text, "block")

    def table(self, text: str) -> str:
        """Label each cell with its column's heading, which a narrow screen shows beside it."""
        headings = [Markup(heading).striptags() for heading in re.findall(r"<th>(.*?)</th>", text, re.DOTALL)]
        labels = cycle(headings)
        body = re.sub("<td ", lambda _: f'<td data-label="{Markup.escape(next(labels))}" ', text)
        is_wide = len(headings) > MAX_NARROW_COLUMNS or 'class="long"' in text
        return f'<div class="scrolling"><table class="{"stacking" if is_wide else "narrow"}">{body}</table></div>'

    def table_cell(self, text: str, align: str | None = None, head: bool = False) -> str:
        css_class = "short" if len(Markup(text).striptags()) <= MAX_UNWRAPPED_LENGTH else "long"
        return f"<th>{text}</th>" if head else f'<td class="{css_class}"><span>{text}</span></td>'


@dataclass
class Block:
    """One part of a notebook's page."""

    kind: str  # text, code, method, parameters, finding, figure, table or card
    html: Markup
    name: str = ""
    caption: Markup = Markup()
    latex_caption: str = ""
    alt: str = ""
    width: int = 0
    cell_number: int = 0
    is_summary: bool = False  # Its cell is tagged `summary`, for the front page.


def render_site(notebooks: Mapping[ExecutedNotebook, NotebookNode], files: Mapping[str, bytes]) -> dict[str, str]:
    """Return each page's text by its path in the archive. `files` has the archive's other contents."""
    docs = {Path(path).stem: content.decode() for path, content in files.items() if Path(path).match("docs/*.md")}
    page_names = {f"notebooks/{executed.source.name}": f"{executed.source.stem}.html" for executed in notebooks}
    page_names |= {f"docs/{name}.md": f"manual-{name}.html" for name in docs}
    renderer = MarkdownRenderer("notebooks", page_names)
    notebook_pages = [_describe_notebook(executed, notebook, renderer) for executed, notebook in notebooks.items()]
    record_directories = sorted({directory for page in notebook_pages for directory in page["records"]})
    records = [_describe_record(directory, files) for directory in record_directories]
    block_kinds = {block.kind for page in notebook_pages for block in page["blocks"]}
    result_kinds = [kind for kind in RESULT_SUFFIXES if kind in block_kinds]
    manual_titles = {f"manual-{name}": _extract_title(text, name) for name, text in docs.items()}
    readme_title = _extract_title(files.get("README.md", b"").decode(), "uqnb")
    site_title = notebook_pages[0]["title"] if readme_title == "uqnb" else readme_title

    jinja = Environment(loader=PackageLoader("uqnb.supplement"), autoescape=select_autoescape(), trim_blocks=True)
    jinja.filters["latex"] = escape.escape_latex
    jinja.globals |= {"notebooks": notebook_pages, "suffixes": RESULT_SUFFIXES, "kinds": result_kinds}

    def render_page(template: str, title: str, **context: Any) -> str:
        return jinja.get_template(template).render(title=title, **context)

    bibliographies = [Path(path).stem for path in files if path.endswith(".bib")]
    pages = {
        "index.html": render_page("index.html", site_title, manual_titles=manual_titles, is_front_page=True),
        "supplement.tex": render_page("supplement.tex", site_title, bibliographies=bibliographies),
        "site/style.css": render_page("style.css", site_title) + CODE_FORMATTER.get_style_defs(".highlight"),
        "site/records.html": render_page("records.html", "Records", records=records),
    }
    for kind in result_kinds:
        pages[f"site/{kind}s.html"] = render_page("results.html", f"{kind.capitalize()}s", kind=kind)
    for record in records:
        name = record["directory"].name
        pages[f"site/record-{name}.html"] = render_page("record.html", name, record=record)
    for page in notebook_pages:
        pages[f"site/{page['name']}.html"] = render_page("notebook.html", page["label"], notebook=page)
    for (name, title), text in zip(manual_titles.items(), docs.values(), strict=True):
        body = MarkdownRenderer("docs", page_names).render_markdown(text)
        pages[f"site/{name}.html"] = render_page("page.html", title, body=body)
    return pages


def _extract_title(markdown: str, default: str) -> str:
    return match[1] if (match := re.search(r"(?m)^# +(.+)", markdown)) else default


def _describe_record(directory: Path, files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the template context of the packed copy of the record in `directory`."""
    prefix = f"results/records/{directory.parent.name}/{directory.name}/"
    key = json.loads(files[f"{prefix}manifest.json"])["key"]
    rows = pd.read_parquet(io.BytesIO(files[f"{prefix}rows.parquet"]))
    preview = {
        column: [escape.excerpt(data.describe_redactions(str(cell)), 60) for cell in cells.values()]
        for column, cells in json.loads(rows.head(PREVIEW_ROW_COUNT).to_json(double_precision=3)).items()
    }
    names = sorted(path.removeprefix(prefix) for path in files if path.startswith(prefix))
    return {"directory": directory, "key": key, "row_count": len(rows), "preview": preview, "files": names}


def _describe_notebook(
    executed: ExecutedNotebook, notebook: NotebookNode, renderer: MarkdownRenderer
) -> dict[str, Any]:
    """Return the template context of `notebook`. Its label is its number, then its title."""
    blocks = [
        replace(block, cell_number=number, is_summary="summary" in cell.metadata.get("tags", []))
        for number, cell in enumerate(notebook.cells, 1)
        for block in _render_cell(cell, cell in get_parameter_cells(notebook), renderer)
    ]
    name = executed.source.stem
    title = _extract_title("\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown"), name)
    label = " ".join([*re.findall(r"^\d+", name), title])
    records = executed.get_record_directories()
    return {"name": name, "title": title, "label": label, "blocks": blocks, "records": records}


def _render_cell(cell: NotebookNode, is_parameter_cell: bool, renderer: MarkdownRenderer) -> list[Block]:
    if cell.cell_type == "markdown":
        text = cell.source
        for name, bundle in cell.get("attachments", {}).items():
            mime_type, content = next(iter(bundle.items()))
            text = text.replace(f"attachment:{name}", f"data:{mime_type};base64,{content}")
        return [Block("text", renderer.render_markdown(text))]
    if cell.cell_type != "code" or not cell.source.strip():
        return []
    code = Markup(highlight(cell.source, PythonLexer(), CODE_FORMATTER))
    outputs = [block for output in cell.outputs if (block := _render_output(output, renderer))]
    if "method" in cell.metadata.get("tags", []):
        return [Block("method", code), *outputs]
    return [*outputs, Block("parameters" if is_parameter_cell else "code", code)]


def _render_output(output: NotebookNode, renderer: MarkdownRenderer) -> Block | None:
    plain_text = output.get("text") or "\n".join(output.get("traceback", []))
    bundle, metadata = output.get("data", {"text/plain": plain_text}), get_output_metadata(output)
    kind, name = metadata.get("kind", "text"), metadata.get("name", "")
    caption = renderer.render_markdown(metadata.get("caption", "")).strip().removeprefix("<p>").removesuffix("</p>")
    alt = output.get("metadata", {}).get("image/png", {}).get("alt", "A figure without a description")
    if kind == "figure":
        if "image/png" not in bundle:  # This output is the caption, which the image's block already has.
            return None
        width = Image.open(io.BytesIO(base64.b64decode(bundle["image/png"]))).width
        return Block(kind, Markup(), name, caption, metadata["latex"], alt, width)
    if "text/html" in bundle:
        html = Markup('<div class="scrolling">{}</div>').format(Markup(bundle["text/html"]))
    elif text := bundle.get("text/markdown") or bundle.get("text/latex"):
        html = renderer.render_markdown(text)
    elif mime_type := next((mime_type for mime_type in ("image/png", "image/jpeg") if mime_type in bundle), None):
        html = Markup('<img src="data:{};base64,{}" alt="{}">').format(mime_type, bundle[mime_type], alt)
    elif "image/svg+xml" in bundle:
        html = Markup(bundle["image/svg+xml"])
    else:
        html = Markup("<pre>{}</pre>").format(ANSI_ESCAPE.sub("", bundle.get("text/plain", "")))
    return Block(kind, html, name, caption)
