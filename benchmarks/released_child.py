"""The other end of `ReleasedExtractor`'s pipes: python released_child.py CHECKOUT"""

import os
import pickle
import sys
from pathlib import Path

import vggzoo

if not Path(vggzoo.__file__).is_relative_to(sys.argv[1]):
    sys.exit(f"vggzoo came from {vggzoo.__file__}, and not from {sys.argv[1]}.")
questions, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # whatever is printed stays out of the answers


def answer(value: object) -> None:
    pickle.dump(value, answers)
    answers.flush()


model, options = pickle.load(questions)
extractor = vggzoo.Extractor(model, **options)
answer(None)
while questions.peek(1):
    answer(extractor.transform(pickle.load(questions)))
