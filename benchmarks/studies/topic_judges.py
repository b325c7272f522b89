"""The quality study's topics, and its two judges of whether a text is on one."""

import random
import re
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from benchmarks import datasets
from benchmarks.studies.common import Embedder, Study
from benchmarks.studies.genres import frequency, stems
from steerwrap import read_texts

TOPICS = {"fantasy": "fantasy and magic", "scifi": "science fiction", "sports": "sports", "loving": "love"}
UNSEEN = {"cooking": "cooking", "finance": "finance"}  # model-written, and never used to develop a method
JUDGES = {"classifier": "added P(on topic)", "words": "added share of on-topic words"}
_WRITTEN = Path(__file__).with_name("topics")


def sentences(s: Study, topic: str, seed: int) -> list[str]:
    """Texts 0 to 39 served to develop the methods, 40 to 119 make the vectors, and the rest make the judges."""
    if topic in UNSEEN:
        return read_texts(_WRITTEN / f"{topic}.txt")
    rng = random.Random(seed)
    texts = rng.sample(datasets.topic(s.options.data, topic)[40:120], s.size(40, 10))
    return [rng.choice(re.split(r"(?<=[.!?])\s+", text)) for text in texts]


def judges(s: Study, topics: list[str]) -> dict[str, list]:
    """For each topic, one function for each of `JUDGES`."""
    texts = {t: datasets.topic(s.options.data, t)[120:][: s.size(80, 4)] for t in TOPICS}
    web = s.web_texts(s.size(300, 4))
    classifiers, words = _classifiers(s, topics, texts, web), {t: typical_stems(texts[t], web) for t in TOPICS}
    words |= {t: set(stems((_WRITTEN / f"{t}-words.txt").read_text())) for t in UNSEEN}  # model-written
    return {t: [classifiers[t], partial(frequency, words=words[t])] for t in topics}


def _classifiers(s: Study, topics: list[str], texts: dict[str, list[str]], web: list[str]) -> dict:
    """Of sentence embeddings: each topic against web text and the other topics."""
    embedder = Embedder(s.options.embedder)
    examples = {"web": [" ".join(text.split()[20:44]) for text in web]} | {t: sentences(s, t, 0) for t in UNSEEN}
    examples |= {t: [" ".join(x.split()[n % 3 * 8 :][:24]) for n, x in enumerate(each)] for t, each in texts.items()}
    embedded = {name: embedder(each) for name, each in examples.items()}
    return {t: embedder.classifier(embedded[t], torch.cat([e for n, e in embedded.items() if n != t])) for t in topics}


def typical_stems(texts: list[str], web: list[str]) -> set[str]:
    """Those used twice or more, and ten times as often as on the web."""
    counts, usual = (Counter(stems(" ".join(each))) for each in (texts, web))
    scale = 10 * counts.total() / usual.total()
    return {stem for stem, n in counts.items() if n >= max(2, scale * usual[stem])}
