"""Runs of the `localise` recipe that were never trained."""

from tests.evaluation import plainly
from vggzoo.models.outputs import output_names
from vggzoo.weights.folder import LocaliserFile, save_folder

CLASSES = ("cat", "dog", "fox")


def made_up(folder, per_class=True, seed=0, answer=None):
    """The classifier and the regressor. With `answer`, the regressor gives those outputs whatever it sees."""
    classifier = plainly.saved(folder / "stages/classifier", CLASSES, seed)
    names = output_names(CLASSES, per_class)
    regressor = plainly.saved(folder, names, seed + 10)
    head = regressor.head.fc
    head.weight.data *= 0 if answer else 0.3
    if answer:
        head.bias.data = head.bias.new_tensor(answer)
    save_folder(regressor, folder, origin="Seeded random numbers", licence="mit", class_names=names)
    LocaliserFile("stages/classifier", {name: [0, 0, 1, 1] for name in CLASSES}).save(folder)
    return classifier, regressor


def merged(boxes, weights):
    """OverFeat's loop, word for word: (mean box, summed weight) for each group."""
    groups = [[index] for index in range(len(boxes))]

    def mean(group):
        return [sum(boxes[index][corner] for index in group) / len(group) for corner in range(4)]

    while len(groups) > 1:
        means = list(map(mean, groups))
        best, one, other = max((iou(means[a], means[b]), a, b) for a in range(len(groups)) for b in range(a))
        if best <= 0.5:
            break
        groups[other] += groups.pop(one)
    return [(mean(group), sum(weights[index] for index in group)) for group in groups]


def iou(one, other):
    shared = max(0, min(one[2], other[2]) - max(one[0], other[0])) * max(
        0, min(one[3], other[3]) - max(one[1], other[1])
    )
    return shared / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other)) - shared)
