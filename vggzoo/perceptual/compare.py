"""`vggzoo compare`: from two folders to their mean distance, by way of a file of distances for each metric."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, groupby, islice
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from vggzoo.data.decoding import UnreadableImage, opened
from vggzoo.data.pair_reading import Incomparable, PairReading
from vggzoo.data.pairs import pair_up
from vggzoo.devices import choose_device
from vggzoo.distributed import Ranks
from vggzoo.errors import DataError, SettingError
from vggzoo.files import write_lines
from vggzoo.metrics import mean_interval
from vggzoo.parallel import align_torch, batches, closed, run_ahead, thread_count, workers
from vggzoo.perceptual.losses import DISTS, LEAST_SIDE, LPIPS
from vggzoo.runs.job import Job, Work
from vggzoo.runs.results import INDEX, MAPS, REPORT, RESULTS, ComparisonResults, Record
from vggzoo.runs.rows import Filled, Item, RowFile, fill

_METRICS = {"lpips": LPIPS, "dists": DISTS}
_MAP_SIDE = 256  # whatever the picture's shape
_PIXELS_READ = 2**23  # of one side in a group, which holds a 4K frame
_PIXELS_IN_A_CPU_BATCH = 8 * 256**2

Measure = Callable[[Tensor, Tensor, Tensor], Tensor]


class Pixels(NamedTuple):
    """Both pictures are uint8 (height, width, 3)."""

    a: np.ndarray
    b: np.ndarray
    traits: int


@dataclass
class Comparison(Job[ComparisonResults]):
    """The whole of `vggzoo compare`. `data` is A and `against` is B, and the other fields are its flags.

    Example:
        >>> results = Comparison(Path("renders"), Path("runs/renders"), Path("gt"), strict=True).run()
        >>> distance = results.metrics["lpips"]
    """

    NAME = "compare"
    data: Path
    against: Path
    metrics: Sequence[str] = ("lpips",)
    worst: int = 8
    """How many pairs get a map of where they differ. Each is measured once more."""

    def _prepare(self, ranks: Ranks) -> Work:
        self._names = names = list(dict.fromkeys(name.lower() for name in self.metrics))
        if not names or not _METRICS.keys() >= set(names):
            raise SettingError(f'A metric must be {" or ".join(_METRICS)}, not "{" ".join(self.metrics)}".')
        self._pairing = pairing = pair_up(self.data, self.against)
        if self.strict and pairing.unpaired:
            raise DataError(f"{' '.join(pairing.remarks)} Give each picture one partner, or leave out --strict.")
        a, b = pairing.roots
        self._items = items = [Item(a / in_a, against=b / in_b) for in_a, in_b in pairing.pairs]
        self._reading = PairReading.of([item.files for item in items], self.pixel_range)
        self._decoding = self._reading.record()
        self._device = choose_device(self.device)
        align_torch()
        needed = dict.fromkeys([*names, *["lpips"] * bool(self.worst)])
        # One metric is held at a time, since each keeps its packed weights.
        self._module = lru_cache(1)(lambda name: _METRICS[name](input_range=(0, 255), precision=self.precision))
        self._records = {name: {"metric": name} | self._module(name).record(self._device) for name in needed}
        files = [self._row_file(f"{name}.npy", 2, name, partial(self._distances, name)) for name in names]
        paths = [in_a for in_a, _ in pairing.pairs]
        return Work(a, self.data, paths, items, files, strict=not self.data.is_dir(), against=self.against)

    def _distances(self, metric: str, x: Tensor, y: Tensor, traits: Tensor) -> Tensor:
        """The traits are kept in the rows, so that a resumed run knows them without reading the pictures."""
        return torch.column_stack([self._module(metric)(x, y).flatten(), traits])

    def _row_file(self, file: str, width: int, metric: str, measure: Measure) -> RowFile:
        settings = [self._records[metric], self._decoding]
        compute = partial(_measured, measure, self._reading, self._device)
        return RowFile(self.out / file, width, settings, compute, [self.out / one for one in (INDEX, RESULTS, REPORT)])

    def _finish(self, filled: list[Filled], common: Record) -> ComparisonResults:
        pairing, kept = self._pairing, filled[-1].kept
        rows = {
            name: np.load(self.out / f"{name}.npy")[np.isin(one.kept, kept)].astype(float)
            for name, one in zip(self._names, filled, strict=True)
        }
        distances, traits = {name: own[:, 0] for name, own in rows.items()}, rows[self._names[0]][:, 1].astype(int)
        on_reading = self._reading.remarks([pairing.pairs[at] for at in kept], traits.tolist())
        index = [
            {"path": pairing.pairs[at][0], "against": pairing.pairs[at][1]}
            | {name: float(column[row]) for name, column in distances.items()}
            for row, at in enumerate(kept)
        ]
        worst = np.argsort(-distances[self._names[0]], kind="stable")[: self.worst].tolist()
        if worst:
            self._map([self._items[kept[row]] for row in worst], filled[-1])
        write_lines(self.out / INDEX, index)

        partners = dict(pairing.pairs)
        for one in common["skipped"]:
            one["against"] = partners[one["path"]]
        copies = sum(len({filled[-1].contents[file].sha256 for file in self._items[at].files}) == 1 for at in kept)
        same = [f"Pairs in which A and B are the same file, or copies of it: {copies:,}."] * bool(copies)
        return ComparisonResults(
            **common,
            settings={"metrics": self._names, "decoding": self._decoding},
            weights=list(self._records.values()),
            remarks=[*pairing.remarks, *same, *on_reading],
            paper=None,
            metrics={name: float(column.mean()) for name, column in distances.items()},
            complete=not (common["skipped"] or pairing.unpaired),
            against=str(pairing.roots[1].resolve()),
            pairs=len(kept),
            computed=sum(one.computed for one in filled),
            intervals={name: mean_interval(column) for name, column in distances.items() if len(column) > 1},
            unpaired=[dict(zip(("path", "against", "reason"), one, strict=True)) for one in pairing.unpaired],
            worst=[index[row] for row in worst],
        )

    def _map(self, items: list[Item], filled: Filled) -> None:
        """The maps are rows too, so a rerun computes only those of pairs that are new among the worst."""

        def announce(done: int, total: int) -> None:
            if total and not done:
                self._note("Mapping where the worst pairs differ.")

        def heat_map(x: Tensor, y: Tensor, _: Tensor) -> Tensor:
            return cast(LPIPS, self._module("lpips")).heat_map(x, y, (_MAP_SIDE, _MAP_SIDE))

        fill(self._row_file(MAPS, _MAP_SIDE**2, "lpips", heat_map), items, filled.contents, Ranks(), True, announce)


def _measured(
    measure: Measure, reading: PairReading, device: torch.device, items: Sequence[Item]
) -> Iterator[np.ndarray | UnreadableImage]:
    """A row for each pair. Consecutive pairs of one size share a batch."""
    budget = _PIXELS_IN_A_CPU_BATCH if device.type == "cpu" else _PIXELS_READ
    with closed(_read_ahead(reading, items)) as pairs:
        for shape, alike in groupby(pairs, lambda pair: None if isinstance(pair, Incomparable) else pair.a.shape):
            if shape is None:
                yield from cast(Iterator[Incomparable], alike)
                continue
            # Not `batches`, which would hold the pair after a full batch too.
            while batch := list(islice(alike, max(1, budget // prod(shape[:2])))):
                yield from _rows(measure, cast(list[Pixels], batch), device)


def _read_ahead(reading: PairReading, items: Sequence[Item]) -> Iterator[Pixels | Incomparable]:
    """While one group of pairs is measured, the next is decoded. A huge pair waits for its turn, to save memory."""
    with workers(thread_count()) as decoders, workers(1) as reader:

        def read(group: list[tuple[Item, int]]) -> list[Pixels | Incomparable]:
            return list(decoders.map(partial(_read, reading), (item for item, _ in group)))

        for is_huge, sized in groupby(((item, _area(item)) for item in items), lambda one: one[1] > _PIXELS_READ):
            if is_huge:
                yield from (_read(reading, item) for item, _ in sized)
            else:
                yield from chain.from_iterable(run_ahead(reader, read, batches(sized, itemgetter(1), _PIXELS_READ), 1))


@torch.no_grad()
def _rows(measure: Measure, batch: list[Pixels], device: torch.device) -> np.ndarray:
    a, b, traits = zip(*batch, strict=True)
    sides = (np.stack(side) if len(side) > 1 else side[0][None] for side in (a, b))
    x, y = (torch.from_numpy(side).to(device).permute(0, 3, 1, 2) for side in sides)
    return measure(x, y, torch.tensor(traits, device=device)).reshape(len(batch), -1).cpu().numpy()


def _area(item: Item) -> int:
    """Of the larger picture, by its header."""
    area = 0
    for file in item.files:
        with suppress(UnreadableImage), opened(file) as picture:
            area = max(area, prod(picture.size))
    return area


def _read(reading: PairReading, item: Item) -> Pixels | Incomparable:
    try:
        *pictures, traits = reading.pair(item.files, LEAST_SIDE)
    except Incomparable as error:
        return Incomparable(error.name, error.reason)  # without the traceback, which holds the pictures
    return Pixels(np.array(pictures.pop(0)), np.array(pictures.pop()), traits)  # each is freed once it is copied
