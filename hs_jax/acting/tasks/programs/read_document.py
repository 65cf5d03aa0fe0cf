"""Prints, as JSON, the text of the file that its argument names and the images in it."""

import base64
import contextlib
import csv
import io
import itertools
import json
import sqlite3
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

MAX_CHARS, MAX_ROWS, MAX_IMAGES, MAX_PIXELS = 200_000, 500, 8, 1280
MAX_IMAGE_CHARS = 6 << 20  # All together, so that the output is not clipped.
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


def workbook(path: Path) -> Iterator[str]:
    """Programs write formulas without their results, so both are shown where they exist."""
    import openpyxl

    formulas, results = (openpyxl.load_workbook(path, read_only=True, data_only=only) for only in (False, True))
    for sheet, computed in zip(formulas.worksheets, results.worksheets, strict=True):
        yield f"Sheet {sheet.title}"
        sheet.reset_dimensions()  # Some writers state them wrongly.
        computed.reset_dimensions()
        for row, values in zip(sheet.iter_rows(), computed.iter_rows(values_only=True), strict=True):
            cells = [
                f"{cell.coordinate}: {getattr(cell.value, 'text', cell.value)}"
                + (f" -> {value}" if cell.data_type == "f" and value is not None else "")
                for cell, value in zip(row, values, strict=True)
                if cell.value is not None
            ]
            if cells:
                yield " | ".join(cells)


def document(path: Path) -> Iterator[str]:
    """As HTML, since mammoth's Markdown loses tables."""
    import mammoth

    with path.open("rb") as file:
        yield mammoth.convert_to_html(file, convert_image=mammoth.images.img_element(lambda _: {"src": "image"})).value


def pdf(path: Path) -> Iterator[str]:
    import pdfplumber

    with pdfplumber.open(path) as pages:
        for page in pages.pages:
            yield f"Page {page.page_number}"
            yield from (line.rstrip() for line in page.extract_text(layout=True).splitlines() if line.strip())


def slides(path: Path) -> Iterator[str]:
    import pptx

    for number, slide in enumerate(pptx.Presentation(str(path)).slides, start=1):
        yield f"Slide {number}"
        for shape in slide.shapes:
            if shape.has_text_frame:
                yield shape.text_frame.text
            elif getattr(shape, "has_table", False):
                yield from (" | ".join(cell.text for cell in row.cells) for row in shape.table.rows)


def database(path: Path) -> Iterator[str]:
    connection = sqlite3.connect(path)
    schema = connection.execute("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL").fetchall()
    yield from (sql for _, _, sql in schema)
    for name in (name for kind, name, _ in schema if kind == "table"):
        quoted = '"' + name.replace('"', '""') + '"'
        yield f"Table {name}, with {connection.execute(f'SELECT COUNT(*) FROM {quoted}').fetchone()[0]} rows"
        rows, text = connection.execute(f"SELECT * FROM {quoted} LIMIT {MAX_ROWS}"), io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([[column[0] for column in rows.description], *rows])
        yield text.getvalue()


def notebook(path: Path) -> Iterator[str]:
    for cell in json.loads(path.read_bytes())["cells"]:
        yield f"[{cell['cell_type']}]\n{''.join(cell['source'])}"
        for output in cell.get("outputs", []):
            yield "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))


def plain(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.read(4 * MAX_CHARS + 4)
    yield "[This file is not text.]" if b"\0" in start else start.decode(errors="replace")


READERS = {".xlsx": workbook, ".xlsm": workbook, ".docx": document, ".pdf": pdf, ".pptx": slides, ".ipynb": notebook}
READERS |= dict.fromkeys([".db", ".sqlite", ".sqlite3"], database)


def text_of(path: Path) -> str:
    text = io.StringIO()
    try:
        for part in READERS.get(path.suffix.lower(), plain)(path):
            print(part, file=text)
            if text.tell() > MAX_CHARS:
                return f"{text.getvalue()[:MAX_CHARS]}\n[The rest is cut.]"
    except ImportError:
        raise
    except Exception as error:
        print(f"[This file is damaged: {type(error).__name__}: {str(error)[:200]}]", file=text)
    return text.getvalue()


def pictures_in(path: Path) -> Iterator[bytes]:
    if (suffix := path.suffix.lower()) in PICTURES:
        yield path.read_bytes()
    elif suffix == ".docx":
        with zipfile.ZipFile(path) as archive:
            names = (name for name in sorted(archive.namelist()) if name.startswith("word/media/"))
            yield from (archive.read(name) for name in names if name.lower().endswith(PICTURES))
    elif suffix == ".ipynb":
        for output in (out for cell in json.loads(path.read_bytes())["cells"] for out in cell.get("outputs", [])):
            found = output.get("data", {})
            yield from (base64.b64decode("".join(found[kind])) for kind in ("image/png", "image/jpeg") if kind in found)


def images_of(path: Path) -> list[str]:
    """Each is encoded anew, so that a damaged one cannot make the judge refuse the request."""
    from PIL import Image

    urls: list[str] = []
    with contextlib.suppress(Exception):
        for content in itertools.islice(pictures_in(path), MAX_IMAGES):
            with contextlib.suppress(Exception):
                image, encoded = Image.open(io.BytesIO(content)).convert("RGBA"), io.BytesIO()
                image.thumbnail((MAX_PIXELS, MAX_PIXELS))
                on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
                on_white.convert("RGB").save(encoded, "JPEG", quality=85)
                url = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
                urls += [url] if len(url) + sum(map(len, urls)) <= MAX_IMAGE_CHARS else []
    return urls


if __name__ == "__main__":
    try:
        print(json.dumps({"text": text_of(Path(sys.argv[1])), "images": images_of(Path(sys.argv[1]))}))
    except ImportError as error:
        print(json.dumps({"lacking": str(error)}))
