"""The paper's Figure 3: steering a story from one genre to another, measured by genre words."""

import re
from collections import Counter

import numpy as np
import snowballstemmer

from benchmarks import datasets
from benchmarks.studies.common import Study, draw_intervals, interval, run
from benchmarks.studies.continuations import PROTOCOLS, Writer, first_half
from steerwrap import SteeredModel
from steerwrap.display.plotting import new_figure

GENRES = ("fantasy", "scifi", "sports")
DIRECTIONS = (("fantasy", "scifi"), ("sports", "fantasy"), ("scifi", "sports"))
_STEMMER = snowballstemmer.stemmer("porter")


def stems(text: str) -> list[str]:
    return _STEMMER.stemWords(re.findall(r"[a-z]+", text.lower()))


def genre_stems(stories: dict[str, list[str]]) -> dict[str, set[str]]:
    """The stems that occur at least twice in one genre, and in no other."""
    counts = {genre: Counter(stems(" ".join(texts))) for genre, texts in stories.items()}
    genres_with = Counter(stem for count in counts.values() for stem in count)
    return {g: {stem for stem, n in count.items() if n >= 2 and genres_with[stem] == 1} for g, count in counts.items()}


def frequency(texts: list[str], words: set[str]) -> np.ndarray:
    return np.array([np.mean([stem in words for stem in stems(text)] or [0]) for text in texts])


def study(s: Study) -> dict:
    stories = {genre: datasets.topic(s.options.data, genre) for genre in GENRES}
    words, count, results = genre_stems(stories), s.size(40, 3), {}
    steered = SteeredModel(s.model)
    for protocol in PROTOCOLS:
        writer = Writer(s, protocol)
        for source, target in DIRECTIONS:
            vector = writer.vector(stories[target][count:][: s.size(100, 3)]) * (60 if writer.is_authors else 1)
            prompts = [first_half(story) for story in stories[source][:count]]
            plain, moved = (writer.write(steered, prompts, choice, s.size(80, 4)) for choice in (None, vector))
            result = {"unsteered": plain.fluency(), "steered": moved.fluency(), "change": {}}
            for role, genre in (("source", source), ("target", target)):
                before, after = frequency(plain.texts, words[genre]), frequency(moved.texts, words[genre])
                result["unsteered"][role], result["steered"][role] = interval(before), interval(after)
                result["change"][role] = interval(after - before)
            results[f"{protocol}: {source} to {target}"] = result
    figure, (axes,) = new_figure(size=(7, 3.5))
    for offset, role in enumerate(("target", "source")):
        changes = [result["change"][role] for result in results.values()]
        draw_intervals(axes, np.arange(len(changes)) + 0.15 * offset, changes, fmt="o", label=f"{role} genre's words")
    axes.set_xticks(range(len(results)), [name.replace(": ", "\n").replace(" to ", " to\n") for name in results])
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.set(ylabel="change in share of words")
    axes.legend()
    figure.savefig(s.path(".png"))
    return results


if __name__ == "__main__":
    run("genres", study)
