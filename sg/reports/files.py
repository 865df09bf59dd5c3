"""Writes a report in every format."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader
from matplotlib import rc_context

from sg.errors import UsageError
from sg.reports.drawing import STYLE
from sg.reports.figures import pictures
from sg.reports.formats import latex, markdown, spreadsheet
from sg.reports.report import Report
from sg.reports.tables import tables


def write_files(report: Report, folder: Path) -> list[str]:
    """Returns what it wrote."""
    if folder.is_file():
        raise UsageError(f"--out must be a folder, and {folder} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    figures = []
    with rc_context(STYLE):
        for picture in pictures(report):
            stem = f"report-{picture.name}"
            picture.figure.savefig(folder / f"{stem}.pdf", metadata={"CreationDate": None})
            picture.figure.set_layout_engine("none")  # the PDF has settled it
            picture.figure.savefig(folder / f"{stem}.png", dpi=160)
            figures.append((picture.caption, f"{stem}.png"))
    texts = {
        "report.md": markdown(report, figures),
        "report.csv": spreadsheet(report),
        "report.tex": latex(report),
        "report.html": page(report, [(caption, (folder / file).read_bytes()) for caption, file in figures]),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [*texts, f"{len(figures)} figures as PNG and PDF"]


def page(report: Report, figures: list[tuple[str, bytes]]) -> str:
    """One file that needs no other, and no network."""
    templates = Environment(loader=PackageLoader("sg.reports", "."), autoescape=True, trim_blocks=True)
    return templates.get_template("page.html").render(
        tables=tables(report),
        facts=report.facts,
        figures=[(caption, b64encode(image).decode()) for caption, image in figures],
    )
