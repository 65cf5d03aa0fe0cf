"""Orthogonal arrays of strength 2: in any two columns, all pairs of levels occur equally often.

Nearly all come from one step. In a difference matrix over a group of order q, the difference of any two columns holds
each element equally often. Adding each element to each of its r rows gives an array of r * q rows, and the columns of
any array of r rows can stand beside it. With the matrices below, that yields the arrays of Rao and Hamming, those of
Addelman and Kempthorne, and the mixed ones of 18 and 36 rows. A column of q levels also serves any divisor of q.
"""

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Int
from numpy.random import RandomState

from hs_jax.core.design.neighbours import Rows

Table = Int[np.ndarray, "rows columns"]
_Sizes = Mapping[int, int]  # The number of levels, by column.
_Columns = dict[int, Int[np.ndarray, "rows"]]

_PRIME_OF = {2: 2, 3: 3, 4: 2, 5: 5, 7: 7, 8: 2, 9: 3}
_TWELVE_OVER_THREE = (
    "000000000000 000011112222 001201220112 002102121021 012021022101 012100212210 "
    "010222011012 011220100221 021012202011 021110021202 022212110100 020121201120"
)


def fewest_rows(sizes: Collection[int]) -> int:
    """Rao's bound. With fewer, the effects of all levels cannot be told apart."""
    return 1 + sum(size - 1 for size in sizes)


def could_exist(count: int, sizes: Collection[int]) -> bool:
    cells = [*sizes, *map(math.prod, itertools.combinations(sizes, 2))]
    return count >= fewest_rows(sizes) and count % math.lcm(*cells) == 0


def draw_array(count: int, sizes: Sequence[int], random: RandomState) -> Rows | None:
    """One of the known arrays of `count` rows, which may repeat a row. Whether there is one is no matter of chance."""
    if count == math.prod(sizes):
        return np.array(list(itertools.product(*map(range, sizes))))
    columns = _draw(count, dict(enumerate(sizes)), random)
    return None if columns is None else np.column_stack([columns[index] for index in range(len(sizes))])


def _draw(count: int, sizes: _Sizes, random: RandomState) -> _Columns | None:
    if not could_exist(count, sizes.values()):
        return None
    if len(sizes) <= 1:
        return {column: np.arange(count) % size for column, size in sizes.items()}
    ways = [functools.partial(_developed, order) for order in _PRIME_OF if count % order == 0]
    ways += [functools.partial(_product, prime) for prime in (2, 3, 5)]
    ways += [functools.partial(_plackett_burman)]
    drawn = (ways[index](count, sizes, random) for index in random.permutation(len(ways)))
    return next(filter(None, drawn), None)


def _developed(order: int, count: int, sizes: _Sizes, random: RandomState) -> _Columns | None:
    fitting = sorted((column for column in sizes if order % sizes[column] == 0), key=lambda column: -sizes[column])
    if not fitting:
        return None
    blocks = _difference_matrix(count // order, order)
    most = fitting[: _width(blocks)]
    # Rows that come from the matrix alone are all about as far apart. One column fewer gives some close neighbours.
    for taken in [most[:-1], most] if most[1:] and random.randint(2) else [most]:
        rest = _draw(count // order, {column: size for column, size in sizes.items() if column not in taken}, random)
        if rest is not None:
            break
    else:
        return None
    matrix = np.vstack([block[:, random.permutation(block.shape[1])[: len(taken)]] for block in blocks])
    sums = _field(order)[0][random.permutation(matrix)]
    columns = {column: sums[:, index].ravel() % sizes[column] for index, column in enumerate(taken)}
    return columns | {column: levels.repeat(order) for column, levels in rest.items()}


def _product(prime: int, count: int, sizes: _Sizes, random: RandomState) -> _Columns | None:
    """Each row of an array for the powers of `prime` in `sizes`, with each row of one for their other factors."""
    powers = {column: math.gcd(size, prime**size) for column, size in sizes.items() if size % prime == 0}
    others = {column: rest for column, size in sizes.items() if (rest := size // powers.get(column, 1)) > 1}
    for part in range(2, count if powers and others else 0):
        if count % part or not could_exist(count // part, others.values()):
            continue
        if (first := _draw(part, powers, random)) and (second := _draw(count // part, others, random)):
            outer, inner = np.divmod(np.arange(count), count // part)
            low = {column: levels[outer] for column, levels in first.items()}
            return low | {c: levels[inner] * powers.get(c, 1) + low.get(c, 0) for c, levels in second.items()}
    return None


def _plackett_burman(count: int, sizes: _Sizes, random: RandomState) -> _Columns | None:
    """A difference matrix over two elements is a Hadamard matrix, and without its column of zeros an array."""
    if set(sizes.values()) != {2} or _width(blocks := _difference_matrix(count, 2)) <= len(sizes):
        return None
    matrix = np.vstack([block[:, 1 + random.permutation(block.shape[1] - 1)[: len(sizes)]] for block in blocks])
    return dict(zip(sizes, matrix.T, strict=True))


def _width(blocks: Sequence[Table]) -> int:
    return min(block.shape[1] for block in blocks)


@functools.cache
def _difference_matrix(count: int, order: int) -> tuple[Table, ...]:
    """The widest of `count` rows, as square blocks to be stacked."""
    if count % order:
        return (np.zeros((1, 1), int),) * count
    if (square := _square(count, order)) is not None:
        return (square,)
    halves = ((part, count - part) for part in range(order, count // 2 + 1, order))
    return max((_difference_matrix(a, order) + _difference_matrix(b, order) for a, b in halves), key=_width)


def _square(count: int, order: int) -> Table | None:
    prime = _PRIME_OF[order]
    if math.gcd(count, prime**count) == count:
        return _field(count)[1] % order
    if order == prime > 2 and count == 2 * prime:  # A square and a non-square times a square meet each value twice.
        y, x = np.indices((prime, prime))
        other = min(set(range(prime)).difference((x**2 % prime).flat))
        shift = (other - 1) * pow(4, -1, prime) * x**2
        lower = [x * y + shift * pow(other, -1, prime), other * (y**2 + x * y) + shift]
        return np.block([[x * y, y**2 + x * y], lower]) % prime
    if order == 2 and count in (12, 20, 24):  # Paley's, from the squares modulo a prime.
        y, x = np.indices((count - 1, count - 1))
        return np.pad(np.isin((x - y) % (count - 1), x**2 % (count - 1)).astype(int), (1, 0))
    if (count, order) == (12, 3):
        return np.array([list(map(int, row)) for row in _TWELVE_OVER_THREE.split()])
    return None


@functools.cache
def _field(order: int) -> tuple[Table, Table]:
    """Addition and multiplication. An element's digits are the coefficients of a polynomial."""
    prime = next(factor for factor in range(2, order + 1) if order % factor == 0)
    places = prime ** np.arange(round(math.log(order, prime)))
    digits = np.arange(order)[:, None] // places % prime

    def products(remainder: Int[np.ndarray, "places"]) -> Table:
        times_x = np.vstack([np.eye(len(places), dtype=int)[1:], remainder])
        shifted = np.stack([digits @ np.linalg.matrix_power(times_x, power) for power in range(len(places))], axis=1)
        return digits @ shifted % prime @ places

    # The modulus is irreducible exactly when no product of other elements is zero.
    return (digits[:, None] + digits) % prime @ places, next(t for t in map(products, digits) if t[1:, 1:].all())
