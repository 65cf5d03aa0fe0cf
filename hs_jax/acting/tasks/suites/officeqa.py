"""OfficeQA: questions on a corpus of Treasury documents, which all sandboxes share as one read-only mount."""

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.spreadsheet import read_table
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import files_under
from hs_jax.core.protocols import Sandbox, Task
from hs_jax.core.settings import Settings, TaskSettings
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message, final_reply

# Questions and documents.
_SIZES = {"officeqa_full": (246, 697), "officeqa_pro": (133, 697), "officeqa_pro_v2": (90, 1435)}
_CORPORA = ("corpus", "treasury_bulletins_parsed/transformed", "parsed_corpus/jsons", "treasury_bulletin_pdfs", "pdfs")
_COLUMNS = ("uid", "question", "answer")
_PROMPT = (
    "Answer this question from the documents in /corpus.\n\n{}\n\n"
    "End your last message with the answer alone, on one line, as <FINAL_ANSWER>answer</FINAL_ANSWER>."
)


class OfficeQA(TaskSuite):
    """`path` is a CSV file of questions, or its folder. The corpus lies beside it."""

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        self._file = path if path.is_file() else _questions_in(path)
        self.name = self._file.stem.replace("_", "-")
        self.size, self._published = _SIZES.get(self._file.stem, (0, 0))
        self._rows = _read_questions(self._file)
        if not (corpus := next(filter(Path.is_dir, (self._file.parent / name for name in _CORPORA)), None)):
            raise UserError(f"{self._file} has no documents beside it, in any of {', '.join(_CORPORA)}.")
        documents = [document for document in files_under(corpus) if not document.name.startswith(".")]
        if link := next(filter(Path.is_symlink, documents), None):
            raise UserError(f"{link} is a link, which a sandbox cannot follow. Copy the corpus with `cp -rL`.")
        sizes = [(str(document.relative_to(corpus)), document.stat().st_size) for document in documents]
        self._corpus, self._digest = corpus, hashlib.sha256(ascii(sizes).encode()).hexdigest()
        self._held, self._has_pdfs = len(documents), any(document.suffix == ".pdf" for document in documents)
        self.mounts = [f"{corpus}:/corpus"]

    @staticmethod
    def is_at(path: Path) -> bool:
        return path.suffix.lower() in (".csv", ".tsv") or any(path.glob("officeqa*.csv"))

    def ids(self) -> list[str]:
        return list(self._rows)

    def load(self, task_id: str, backstage: Backstage) -> Task:
        row = self._rows[task_id]
        metadata = {"category": row.get("difficulty", ""), "answer": row["answer"], "corpus": self._digest}
        return Task(task_id, _PROMPT.format(row["question"]), compare_final_answer, metadata=metadata)

    def inputs(self) -> list[Path]:
        return [self._file, self._corpus]

    def deviations(self, settings: Settings) -> list[str]:
        found = {
            f"The corpus has {self._held} of the {self._published} documents.": self._held < self._published,
            "The corpus is in parsed form; the owners' results for agents are on the PDFs.": not self._has_pdfs,
            "The sandbox has no network; the owners' agents could search the web.": not settings.sandbox.network,
        }
        return [deviation for deviation, applies in found.items() if applies]


def _questions_in(folder: Path) -> Path:
    """A published name comes first: that of a copy, such as `officeqa_full (1).csv`, sorts before it."""
    files = sorted(folder.glob("officeqa*.csv"), key=lambda file: (file.stem not in _SIZES, file.stem))
    if not files:
        raise UserError(f"{folder} has no officeqa_full.csv. The questions are in the data set databricks/officeqa.")
    return files[0]


def _read_questions(path: Path) -> dict[str, dict[str, str]]:
    rows: dict[str, dict[str, str]] = {}
    for where, row in read_table(path, _COLUMNS):
        if rows.setdefault(row["uid"], row) is not row:
            raise UserError(f"{where}: an earlier row has the uid {row['uid']}. Give each its own.")
    return rows


async def compare_final_answer(task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
    return Grade(float(is_correct(task.metadata["answer"], final_reply(transcript))), formula="officeqa")


# The owners' rule for comparing answers, at their default tolerance of 0.

_CURRENCY = "[$£€¥₹¢₩₽]"
_NUMBER = re.compile(r"-?\d+\.?\d*%?")
_UNITS = ("trillions?", "billions?|b", "millions?|m", "thousands?|k")
_NO_WORDS = re.compile(r"\b((trillion|billion|million|thousand|hundred)s?|percent|percentage|%)\b")


class _Number(NamedTuple):
    value: float
    unit: str | None  # A unit never rescales. It only conflicts with another.

    def equals(self, other: "_Number") -> bool:
        return self.value == other.value and (self.unit == other.unit or None in (self.unit, other.unit))


def is_correct(gold: str, reply: str) -> bool:
    closed = re.match("(?is).*</FINAL_ANSWER>", reply)  # Else each tag that is never closed costs a search to the end.
    spans = re.findall("(?is)<FINAL_ANSWER>(.*?)</FINAL_ANSWER>", closed[0] if closed else "")
    answer = (spans[-1] if spans else reply).strip()
    if len(answer.splitlines()) != 1 or len(answer) > 250 or "unable to determine" in answer.lower():
        return False
    wanted, given = _numbers(gold), _numbers(answer)
    if not wanted:
        return not given and _as_text(gold) == _as_text(answer)
    if re.search("<[^>]*>", answer):
        return False
    if not (any(_is_year(number.value) for number in wanted) or (len(wanted) == 1 and _words(gold))):
        given = [number for number in given if not _is_year(number.value)]
    values = [number.value for number in wanted]
    if len(wanted) > 1 and (listed := _list_in(gold)) and _splits_into(listed, values):
        in_order = len(given) == len(wanted) and all(map(_Number.equals, wanted, given))
        return in_order or _splits_into(_list_in(answer) or _tidy(answer), values)
    ours, theirs = _words(answer), _words(gold)
    same_words = not theirs or (bool(ours) and (ours in theirs or theirs in ours))
    return same_words and len(given) == len(wanted) and all(any(map(number.equals, given)) for number in wanted)


def _tidy(text: str) -> str:
    return " ".join(text.replace("\N{MINUS SIGN}", "-").split())


def _signed(text: str) -> str:
    """Accountants write a negative number in parentheses. Currency signs go."""

    def negated(match: re.Match[str]) -> str:
        return match[0] if not match[1] and _is_year(float(match[2].replace(",", ""))) else f"-{match[2]}"

    bracketed = rf"\(\s*({_CURRENCY})?\s*((?:\d{{1,3}}(?:,\d{{3}})*|\d+)(?:\.\d+)?)\s*\)"
    return re.sub(_CURRENCY, "", re.sub(bracketed, negated, _tidy(text)))


def _numbers(text: str) -> list[_Number]:
    text = re.sub(r"(?<![\d.])\d{1,3}(,\d{3})+(\.\d+)?(?!\d)", lambda match: match[0].replace(",", ""), _signed(text))
    numbers = []
    for match in _NUMBER.finditer(text):
        around = text[max(match.start() - 20, 0) : match.end() + 20].lower()
        unit = next((unit for unit in _UNITS if re.search(rf"\b({unit})\b", around)), None)
        numbers.append(_Number(float(match[0].rstrip("%")), unit))
    return numbers


def _is_year(value: float) -> bool:
    return 1900 <= value <= 2100 and value.is_integer()


def _words(text: str) -> str:
    rest = _NO_WORDS.sub("", _NUMBER.sub("", _tidy(text).lower()).replace(",", ""))
    words = " ".join(re.findall(r"\w+", rest))
    return words if len(words) > 1 else ""


def _as_text(text: str) -> str:
    return " ".join(re.sub(r"\([^)]*\)", "", text.strip().lower().strip('"').strip("'")).split())


def _list_in(text: str) -> str:
    """What the only pair of brackets holds, if there is no digit outside it."""
    outside, *rest = re.split(r"\[([^\[\]]+)\]", _tidy(text))
    return rest[0] if len(rest) == 2 and not re.search(r"\d", outside + rest[1]) else ""


def _splits_into(text: str, values: Sequence[float]) -> bool:
    """Whether its commas can be read, each as a separator or as one of thousands, to give `values`."""
    chunks = text.split(",")

    @functools.cache
    def fits(start: int, index: int) -> bool:
        if index == len(values):
            return start == len(chunks)
        items = ((end, _signed(",".join(chunks[start:end]))) for end in range(start + 1, len(chunks) + 1))
        return any(
            re.fullmatch(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?%?", item)
            and float(item.rstrip("%").replace(",", "")) == values[index]
            and fits(end, index + 1)
            for end, item in items
        )

    return fits(0, 0)
