"""The families of built-in tasks. Each makes a puzzle from a random source and a level: 0, 1 or 2."""

import itertools
import posixpath
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from random import Random
from typing import NamedTuple

from hs_jax.acting.tasks.builtin.words import FOLDERS, KEYS, STEMS, WORDS


class Puzzle(NamedTuple):
    prompt: str
    files: dict[str, str]
    target: str  # The file that is graded.
    expected: str
    solution: str  # A bash script that works the answer out from the files.


def copy(random: Random, level: int) -> Puzzle:
    source, target, *others = _names(random, 3 + 2 * level)
    source = f"{random.choice(FOLDERS)}/{source}" if level >= 1 else source
    target = f"{random.choice(FOLDERS)}/{target}" if level == 2 else target
    files = _one_word_each(random, [source, *others])
    solution = f"mkdir -p {posixpath.dirname(target) or '.'} && cp {source} {target}"
    return Puzzle(f"Copy the word in {source} to {target}.", files, target, files[source], solution)


def lookup(random: Random, level: int) -> Puzzle:
    source, target = _names(random, 2)
    table = {key: random.choice(WORDS) for key in random.sample(KEYS, (3, 10, 30)[level])}
    key = random.choice(list(table))
    files = {source: _lines(f"{name}={value}" for name, value in table.items())}
    solution = f"sed -n 's/^{key}=//p' {source} > {target}"
    return Puzzle(f"Write the value of {key} in {source} to {target}.", files, target, table[key], solution)


def edit(random: Random, level: int) -> Puzzle:
    (path,) = _names(random, 1)
    new, *words = random.sample(WORDS, (3, 10, 40)[level])
    old, text = random.choice(words), _lines(words)
    prompt = f"In {path}, replace {old} with {new}."
    return Puzzle(prompt, {path: text}, path, text.replace(old, new), f"sed -i s/{old}/{new}/ {path}")


def recover(random: Random, level: int) -> Puzzle:
    name, target, *others = _names(random, 3 + 2 * level)
    source = "/".join([*random.sample(FOLDERS, level + 1), name])
    files = _one_word_each(random, [source, *others])
    prompt = f"Copy the word in {name} to {target}. The file may have moved."
    return Puzzle(prompt, files, target, files[source], f'cp "$(find . -name {name})" {target}')


def count(random: Random, level: int) -> Puzzle:
    target, *names = _names(random, 6)
    words, folder = random.sample(WORDS, 4), random.choice(FOLDERS)
    paths = [f"{folder}/{name}" for name in names] if level == 2 else names[:1]
    files = {path: _lines(random.choices(words, k=random.randint(20, 99))) for path in paths}
    lines = "".join(files.values()).split()
    what, answer, command = [
        (f"lines in {paths[0]}", len(lines), f"wc -l < {paths[0]}"),
        (f"lines in {paths[0]} that say {words[0]}", lines.count(words[0]), f"grep -c {words[0]} {paths[0]}"),
        (
            f"lines in all of {folder}/ that say {words[0]}",
            lines.count(words[0]),
            f"cat {folder}/* | grep -c {words[0]}",
        ),
    ][level]
    return Puzzle(f"Write the number of {what} to {target}.", files, target, str(answer), f"{command} > {target}")


def compute(random: Random, level: int) -> Puzzle:
    stem, target = random.choice(STEMS), _names(random, 1)[0]
    items = random.sample(WORDS, 3)
    rows = [(item, random.randint(1, 999), random.randint(1, 9)) for item in items * (3, 15, 71)[level]]
    what, answer, expression = [
        ("sum of the prices", sum(price for _, price, _ in rows), "sum(int(r['price']) for r in rows)"),
        (
            "sum of price times units",
            sum(price * units for _, price, units in rows),
            "sum(int(r['price']) * int(r['units']) for r in rows)",
        ),
        (
            f"median price of {items[0]}",
            statistics.median(price for item, price, _ in rows if item == items[0]),
            f"statistics.median(int(r['price']) for r in rows if r['item'] == '{items[0]}')",
        ),
    ][level]
    random.shuffle(rows)
    files = {f"{stem}.csv": _lines(["item,price,units", *(",".join(map(str, row)) for row in rows)])}
    program = f"import csv, statistics; rows = list(csv.DictReader(open('{stem}.csv'))); print({expression})"
    prompt = f"Compute the {what} in {stem}.csv, and write that whole number to {target}."
    return Puzzle(prompt, files, target, str(answer), f'python3 -c "{program}" > {target}')


def sort(random: Random, level: int) -> Puzzle:
    source, target = _names(random, 2)
    words = random.sample(WORDS, 8)
    words = random.choices(words, k=60) if level else words
    counts = Counter(words)
    what, answer, command = [
        ("words of {} in alphabetical order", sorted(words), ""),
        ("distinct words of {} in alphabetical order", sorted(counts), " -u"),
        (
            "distinct words of {}, most frequent first and ties in alphabetical order",
            sorted(counts, key=lambda word: (-counts[word], word)),
            " | uniq -c | sort -k1,1nr -k2 | cut -c9-",
        ),
    ][level]
    prompt = f"Write the {what.format(source)}, one on each line, to {target}."
    return Puzzle(prompt, {source: _lines(words)}, target, _lines(answer), f"sort {source}{command} > {target}")


def chain(random: Random, level: int) -> Puzzle:
    """Read one file a turn, the easy chain outlasts C2's context and the others C1's too."""
    target, *names = _names(random, len(STEMS))
    links, dead_ends = names[: (6, 12, 18)[level]], names[-4:]
    first, last, *decoys = random.sample(WORDS, 2 + len(dead_ends))
    files = {name: f"Go on to {following}\n" for name, following in itertools.pairwise(links)}
    files[links[0]] = f"Word: {first}\n{files[links[0]]}"
    files |= {name: f"Word: {word}\n" for name, word in zip([links[-1], *dead_ends], [last, *decoys], strict=True)}
    prompt = f"Follow the trail of files from {links[0]}. Write the two words on it to {target}, in order, on one line."
    solution = (
        f'name={links[0]}; while [ -n "$name" ]; do sed -n "s/^Word: //p" "$name"; '
        f'name=$(sed -n "s/^Go on to //p" "$name"); done | xargs > {target}'
    )
    return Puzzle(prompt, files, target, f"{first} {last}", solution)


FAMILIES: dict[str, Callable[[Random, int], Puzzle]] = {
    family.__name__: family for family in (copy, lookup, edit, recover, count, compute, sort, chain)
}


def _names(random: Random, count: int) -> list[str]:
    return [f"{stem}.txt" for stem in random.sample(STEMS, count)]


def _one_word_each(random: Random, paths: list[str]) -> dict[str, str]:
    return {path: f"{word}\n" for path, word in zip(paths, random.sample(WORDS, len(paths)), strict=True)}


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
