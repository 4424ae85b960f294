"""An error rate with its interval, in the same words on the terminal and on a page."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple


class Figure(NamedTuple):
    title: str
    value: str
    aside: str


def figure(title: str, results: Mapping[str, Any], metric: str) -> Figure:
    least, most = results["intervals"][metric]
    return Figure(title, f"{results['metrics'][metric]:.1%}", f"95% interval {least:.1%} to {most:.1%}")


def in_columns(figures: Iterable[Figure]) -> Iterator[str]:
    return (f"  {title:<22}{value:>5}  ({aside})" for title, value, aside in figures)


def manner(settings: Mapping[str, Any]) -> str:
    return f"{settings['views']} at Q={','.join(map(str, settings['scales']))}"
